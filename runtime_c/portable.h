/* The vector operations that a processor has instructions for, in C that any GCC or Clang builds. A target's header
 * replaces those that it can do better. */

/* a * b + c, rounded once where that is an instruction. */
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || (defined(__ARM_FEATURE_FMA) && defined(__ARM_FP))
STRATA_INLINE strata_f32v strata_fma_f32v(strata_f32v a, strata_f32v b, strata_f32v c) {
    STRATA_UNROLL for (int l = 0; l < STRATA_LANES; l++) c[l] = __builtin_fmaf(a[l], b[l], c[l]);
    return c;
}
#else
#define STRATA_UNFUSED
STRATA_INLINE strata_f32v strata_fma_f32v(strata_f32v a, strata_f32v b, strata_f32v c) { return a * b + c; }
#endif

/* These serve int32 too, so their memory may be of any type. */
typedef float strata_any_f32 __attribute__((may_alias));

/* Moves the first n lanes. The others load as zero, and their memory is not touched. */
STRATA_INLINE strata_f32v strata_load_first_f32v(const float *p, ptrdiff_t n) {
    strata_f32v v = {0};
    STRATA_UNROLL for (int l = 0; l < STRATA_LANES; l++) if (l < n) v[l] = ((const strata_any_f32 *)p)[l];
    return v;
}

STRATA_INLINE void strata_store_first_f32v(float *p, strata_f32v v, ptrdiff_t n) {
    STRATA_UNROLL for (int l = 0; l < STRATA_LANES; l++) if (l < n) ((strata_any_f32 *)p)[l] = v[l];
}

/* Defines the load that widens n elements to 32-bit lanes. */
#define STRATA_WIDENING_LOAD(name, element) \
    STRATA_INLINE strata_i32v name(const element *p, ptrdiff_t n) { \
        strata_i32v v = {0}; \
        STRATA_UNROLL for (int l = 0; l < STRATA_LANES; l++) if (l < n) v[l] = p[l]; \
        return v; \
    }

STRATA_WIDENING_LOAD(strata_load_i8v, int8_t)

STRATA_WIDENING_LOAD(strata_load_u8v, uint8_t)

STRATA_WIDENING_LOAD(strata_load_i16v, int16_t)

STRATA_WIDENING_LOAD(strata_load_u16v, uint16_t)

/* Defines the store of the low bits of n lanes. */
#define STRATA_NARROWING_STORE(name, element) \
    STRATA_INLINE void name(element *p, strata_i32v v, ptrdiff_t n) { \
        STRATA_UNROLL for (int l = 0; l < STRATA_LANES; l++) if (l < n) p[l] = (element)v[l]; \
    }

STRATA_NARROWING_STORE(strata_store_i8v, int8_t)

STRATA_NARROWING_STORE(strata_store_u8v, uint8_t)

STRATA_NARROWING_STORE(strata_store_i16v, int16_t)

STRATA_NARROWING_STORE(strata_store_u16v, uint16_t)

/* a > b ? a : b, so b where either is NaN. */
STRATA_INLINE strata_f32v strata_greater_f32v(strata_f32v a, strata_f32v b) { return strata_select_f32v(strata_lt_f32v(b, a), a, b); }

STRATA_INLINE strata_f32v strata_lesser_f32v(strata_f32v a, strata_f32v b) { return strata_select_f32v(strata_lt_f32v(a, b), a, b); }

/* Defines a function that applies one of the C library's to each lane. */
#define STRATA_EACH_LANE(name, function) \
    STRATA_INLINE strata_f32v name(strata_f32v x) { \
        STRATA_UNROLL for (int l = 0; l < STRATA_LANES; l++) x[l] = function(x[l]); \
        return x; \
    }

STRATA_EACH_LANE(strata_sqrt_f32v, sqrtf)

STRATA_EACH_LANE(strata_round_f32v, rintf)

STRATA_EACH_LANE(strata_floor_f32v, floorf)

STRATA_EACH_LANE(strata_ceil_f32v, ceilf)

/* Adds to each lane the products of its two int16 in a with those in b. */
STRATA_INLINE strata_i32v strata_add_pairs_i32v(strata_i32v sums, strata_i32v a, strata_i32v b) {
    const strata_i32v low = strata_i32v_from_i16v(a) * strata_i32v_from_i16v(b), high = (a >> 16) * (b >> 16);
    return strata_add_i32v(sums, strata_add_i32v(low, high));
}
