/* AVX2 vectors, through GCC's vector types and built-ins, which clang has too. */

#if !defined(__AVX2__) || !defined(__FMA__)
#error "This file was generated for x86-64-v3: build it with -march=x86-64-v3, or -march=native on such a machine."
#endif
#define STRATA_LANES 8

/* Moves the first n lanes. The others load as zero, and their memory is not touched. */
STRATA_INLINE strata_f32v strata_load_first_f32v(const float *p, ptrdiff_t n) {
    return __builtin_ia32_maskloadps256((const strata_f32v *)(const void *)p, strata_iota_i32v() < (int32_t)n);
}

STRATA_INLINE void strata_store_first_f32v(float *p, strata_f32v v, ptrdiff_t n) {
    __builtin_ia32_maskstoreps256((strata_f32v *)(void *)p, strata_iota_i32v() < (int32_t)n, v);
}

STRATA_INLINE strata_f32v strata_fma_f32v(strata_f32v a, strata_f32v b, strata_f32v c) {
#ifdef __clang__
    return a * b + c;
#else
    return __builtin_ia32_vfmaddps256(a, b, c);
#endif
}

#define STRATA_ROUND "vroundps"
