/* The intrinsics that NEON and Helium spell alike. */

/* For NEON, compilers fold a splat into the instruction's by-element form. */
STRATA_INLINE strata_f32v strata_fma_f32v(strata_f32v a, strata_f32v b, strata_f32v c) {
    return (strata_f32v)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

STRATA_INLINE strata_i32v strata_max_i32v(strata_i32v a, strata_i32v b) { return (strata_i32v)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }

STRATA_INLINE strata_i32v strata_min_i32v(strata_i32v a, strata_i32v b) { return (strata_i32v)vminq_s32((int32x4_t)a, (int32x4_t)b); }

STRATA_INLINE strata_f32v strata_round_f32v(strata_f32v x) { return (strata_f32v)vrndnq_f32((float32x4_t)x); }

STRATA_INLINE strata_f32v strata_floor_f32v(strata_f32v x) { return (strata_f32v)vrndmq_f32((float32x4_t)x); }

STRATA_INLINE strata_f32v strata_ceil_f32v(strata_f32v x) { return (strata_f32v)vrndpq_f32((float32x4_t)x); }

/* Towards zero, saturating, and NaN as 0. */
STRATA_INLINE strata_i32v strata_i32v_from_f32v(strata_f32v x) { return (strata_i32v)vcvtq_s32_f32((float32x4_t)x); }
