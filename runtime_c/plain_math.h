/* exp, erf and tanh without a call or a branch, so that a C compiler can put them in vectors. Where it has none, they
 * are the C library's. The polynomials are those of vector_math.h, and each result is within 3 units in the last place. */

#ifdef __GNUC__
#define STRATA_PLAIN static inline __attribute__((always_inline))
#else
#define STRATA_PLAIN static inline
#endif

/* Choices are made on bits: GCC keeps a branch wherever a float operation in it could raise an exception. */
STRATA_PLAIN float strata_pick_f32(int condition, float a, float b) {
    const uint32_t mask = 0u - (uint32_t)condition;
    return strata_f32_from_bits((strata_bits_f32(a) & mask) | (strata_bits_f32(b) & ~mask));
}

/* The magnitude of a, which is not negative, with the sign of b. */
STRATA_PLAIN float strata_signed_f32(float a, float b) { return strata_f32_from_bits(strata_bits_f32(a) | (strata_bits_f32(b) & 0x80000000u)); }

/* The polynomial with these coefficients, highest power first. */
STRATA_PLAIN float strata_quartic(float x, float a, float b, float c, float d, float e) {
    return strata_fma_f32(strata_fma_f32(strata_fma_f32(strata_fma_f32(a, x, b), x, c), x, d), x, e);
}

STRATA_PLAIN float strata_sextic(float x, float a, float b, float c, float d, float e, float f, float g) {
    return strata_fma_f32(strata_fma_f32(strata_quartic(x, a, b, c, d, e), x, f), x, g);
}

/* exp(x) = 2^n exp(r), for x from -104 to 89. The first part of ln 2 is short, so its product with n is exact. */
STRATA_PLAIN float strata_bounded_exp(float x) {
    const int32_t biased = (int32_t)strata_fma_f32(x, 1.44269504f, 254.5f), half = biased >> 1;
    const float n = (float)(biased - 254), r = strata_fma_f32(n, -1.42860682e-6f, strata_fma_f32(n, -0.693145752f, x));
    const float y = strata_sextic(r, 0.0013814602f, 0.008368716f, 0.04166839f, 0.16666521f, 0.49999994f, 1.0f, 1.0f);
    return y * strata_f32_from_bits((uint32_t)half << 23) * strata_f32_from_bits((uint32_t)(biased - half) << 23);
}

STRATA_PLAIN float strata_plain_exp(float x) {
    if (!STRATA_AUTO_VECTORS) return expf(x);
    const int vanishes = x < -104.0f; /* underflow is slow on some cores */
    const float y = strata_bounded_exp(strata_pick_f32(x < 89.0f, strata_pick_f32(vanishes, 0.0f, x), 89.0f));
    return strata_pick_f32(x != x, x, strata_pick_f32(vanishes, 0.0f, y));
}

/* erf(x) = x P(x^2) up to 1, and 1 - exp(Q(x)) from there. */
STRATA_PLAIN float strata_plain_erf(float x) {
    if (!STRATA_AUTO_VECTORS) return erff(x);
    const float a = fabsf(x), s = a * a, t = strata_pick_f32(a < 4.0f, a, 4.0f);
    const float p = strata_sextic(s, 7.853908e-05f, -0.0008010209f, 0.0051883296f, -0.026853813f, 0.112835854f, -0.37612626f, 0.12837917f);
    const float q = strata_sextic(t, 0.00018413161f, -0.0029261184f, 0.021753797f, -0.10293443f, -0.6383393f, -1.1269743f, -0.00036927048f);
    return strata_signed_f32(strata_pick_f32(a >= 1.0f, 1.0f - strata_bounded_exp(q), strata_fma_f32(a, p, a)), x);
}

/* tanh(x) = x + x^3 P(x^2) up to 0.625, and 1 - 2 / (exp(2x) + 1) from there. */
STRATA_PLAIN float strata_plain_tanh(float x) {
    if (!STRATA_AUTO_VECTORS) return tanhf(x);
    const float a = fabsf(x), s = a * a, e = strata_bounded_exp(strata_pick_f32(a < 10.0f, a + a, 20.0f));
    const float p = strata_quartic(s, -0.0057170456f, 0.020650588f, -0.053743497f, 0.13331491f, -0.33333284f);
    return strata_signed_f32(strata_pick_f32(a >= 0.625f, 1.0f - 2.0f / (e + 1.0f), strata_fma_f32(a * s, p, a)), x);
}
