/* The dot-product extension of AArch64. */

#ifndef __ARM_FEATURE_DOTPROD
#error "This file was generated for aarch64-dotprod: build it with -march=armv8.2-a+dotprod, or -mcpu=native on such a machine."
#endif
/* Adds x[0] w[4 l] + ... + x[3] w[4 l + 3] to each lane l. The intrinsic would take a second instruction to spread x. */
STRATA_INLINE strata_i32v strata_dot_i8_i8(strata_i32v sums, const int8_t *x, const int8_t *w) {
    float four;
    memcpy(&four, x, sizeof four);
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(vld1q_s8(w)), "w"(four));
    return sums;
}

/* Adds 8 products to each lane. In its word, the bytes' low nibbles come before their high ones. */
STRATA_INLINE strata_i32v strata_dot_i8_u4(strata_i32v sums, const int8_t *x, const int32_t *w) {
    const uint8x16_t bytes = (uint8x16_t)vld1q_s32(w);
    __asm__("sdot %0.4s, %1.16b, %3.4b[0]\n\tsdot %0.4s, %2.16b, %3.4b[1]"
            : "+&w"(sums) : "w"(vandq_u8(bytes, vdupq_n_u8(15))), "w"(vshrq_n_u8(bytes, 4)), "w"(vld1_s8(x)));
    return sums;
}
