/* AVX-512 vectors, through GCC's vector types and built-ins, which clang has too. */

#if !defined(__AVX512F__) || !defined(__AVX512DQ__)
#error "This file was generated for x86-64-v4: build it with -march=x86-64-v4, or -march=native on such a machine."
#endif
#define STRATA_LANES 16

/* Moves the first n lanes. The others load as zero, and their memory is not touched. */
STRATA_INLINE strata_f32v strata_load_first_f32v(const float *p, ptrdiff_t n) {
    return __builtin_ia32_loadups512_mask(p, (strata_f32v){0}, (unsigned short)((1u << n) - 1));
}

STRATA_INLINE void strata_store_first_f32v(float *p, strata_f32v v, ptrdiff_t n) {
    __builtin_ia32_storeups512_mask(p, v, (unsigned short)((1u << n) - 1));
}

STRATA_INLINE strata_f32v strata_fma_f32v(strata_f32v a, strata_f32v b, strata_f32v c) {
#ifdef __clang__
    return a * b + c;
#else
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
#endif
}

#define STRATA_ROUND "vrndscaleps"
