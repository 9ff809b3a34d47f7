/* The extensions of AArch64 that multiply matrices of int8, and float16 into float32. */

#if !defined(__ARM_FEATURE_MATMUL_INT8) || !defined(__ARM_FEATURE_FP16_FML)
#error "This file was generated for aarch64-i8mm: build it with -march=armv8.2-a+dotprod+i8mm+fp16fml, or -mcpu=native on such a machine."
#endif
/* Adds the products of two rows of 8 with two columns of 8. */
STRATA_INLINE strata_i32v strata_dot_i8_i8_2x2(strata_i32v sums, const int8_t *x, const int8_t *w) {
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(vld1q_s8(x)), "w"(vld1q_s8(w)));
    return sums;
}

/* Adds x[0] w[l] + x[1] w[4 + l] to each lane l. The products are exact. An element must be in one of 16 registers. */
STRATA_INLINE strata_f32v strata_dot_f16_f16(strata_f32v sums, const uint16_t *x, const uint16_t *w) {
    float pair;
    memcpy(&pair, x, sizeof pair);
    __asm__("fmlal %0.4s, %1.4h, %2.h[0]\n\tfmlal2 %0.4s, %1.4h, %2.h[1]" : "+&w"(sums) : "w"(vld1q_u16(w)), "x"(pair));
    return sums;
}
