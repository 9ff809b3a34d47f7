/* What both encodings of VNNI share. Its dot products do not saturate. */

/* Adds to each lane the products of its two int16 in a with those in b. */
STRATA_INLINE strata_i32v strata_add_pairs_i32v(strata_i32v sums, strata_i32v a, strata_i32v b) {
    STRATA_VNNI("vpdpwssd", sums, a, b);
    return sums;
}

/* Adds x[0] w[4 l] + ... + x[3] w[4 l + 3] to each lane l. */
STRATA_INLINE strata_i32v strata_dot_u8_i8(strata_i32v sums, const uint8_t *x, const int8_t *w) {
    STRATA_VNNI("vpdpbusd", sums, strata_splat_bytes(x), strata_load_i32v((const int32_t *)(const void *)w, STRATA_LANES));
    return sums;
}
