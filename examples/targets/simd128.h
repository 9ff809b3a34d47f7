/* What SSE2 and NEON do better than the portable vector operations. Blank lines separate the definitions. */

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "This file was generated for simd128: build it for x86-64 or AArch64."
#endif

STRATA_INLINE strata_f32v strata_sqrt_f32v(strata_f32v x) {
#ifdef __SSE2__
    return (strata_f32v)_mm_sqrt_ps((__m128)x);
#else
    return (strata_f32v)vsqrtq_f32((float32x4_t)x);
#endif
}

/* Adds x[0] w[2 l] + x[1] w[2 l + 1] to each lane l. */
STRATA_INLINE strata_i32v strata_dot_i16_i16(strata_i32v sums, const int16_t *x, const int16_t *w) {
#ifdef __SSE2__
    int32_t pair;
    memcpy(&pair, x, sizeof pair);
    const __m128i weights = _mm_loadu_si128((const __m128i *)(const void *)w);
    return strata_add_i32v(sums, (strata_i32v)_mm_madd_epi16(_mm_set1_epi32(pair), weights));
#else
    const int16x4x2_t weights = vld2_s16(w);
    return (strata_i32v)vmlal_n_s16(vmlal_n_s16((int32x4_t)sums, weights.val[0], x[0]), weights.val[1], x[1]);
#endif
}
