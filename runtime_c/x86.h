/* Instructions that AVX2 and AVX-512 spell alike. As assembly they serve gcc and clang, whose built-ins differ. */

/* a > b ? a : b, so b where either is NaN. */
STRATA_INLINE strata_f32v strata_greater_f32v(strata_f32v a, strata_f32v b) {
    strata_f32v r;
    __asm__("vmaxps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));
    return r;
}

STRATA_INLINE strata_f32v strata_lesser_f32v(strata_f32v a, strata_f32v b) {
    strata_f32v r;
    __asm__("vminps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b));
    return r;
}

STRATA_INLINE strata_f32v strata_sqrt_f32v(strata_f32v x) { __asm__("vsqrtps %0, %0" : "+v"(x)); return x; }

STRATA_INLINE strata_f32v strata_round_f32v(strata_f32v x) { __asm__(STRATA_ROUND " $8, %0, %0" : "+v"(x)); return x; }

STRATA_INLINE strata_f32v strata_floor_f32v(strata_f32v x) { __asm__(STRATA_ROUND " $9, %0, %0" : "+v"(x)); return x; }

STRATA_INLINE strata_f32v strata_ceil_f32v(strata_f32v x) { __asm__(STRATA_ROUND " $10, %0, %0" : "+v"(x)); return x; }
