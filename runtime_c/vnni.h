/* What both encodings of VNNI share. Its dot products do not saturate. */

/* Adds to each lane the products of its two int16 in a with those in b. */
STRATA_INLINE strata_i32v strata_add_pairs_i32v(strata_i32v sums, strata_i32v a, strata_i32v b) {
    STRATA_VNNI("vpdpwssd", sums, a, b);
    return sums;
}

/* Adds x[0] w[4 l] + ... + x[3] w[4 l + 3] to each lane l. */
STRATA_INLINE strata_i32v strata_dot_u8_i8(strata_i32v sums, const uint8_t *x, const int8_t *w) {
    STRATA_VNNI("vpdpbusd", sums, strata_splat_bytes(x), strata_load_words(w));
    return sums;
}

/* Adds 8 products to each lane. In its word, the bytes' low nibbles come before their high ones. */
STRATA_INLINE strata_i32v strata_dot_i8_u4(strata_i32v sums, const int8_t *x, const int32_t *w) {
    const strata_i32v words = strata_load_words(w);
    STRATA_VNNI("vpdpbusd", sums, words & 0x0f0f0f0f, strata_splat_bytes(x));
    STRATA_VNNI("vpdpbusd", sums, words >> 4 & 0x0f0f0f0f, strata_splat_bytes(x + 4));
    return sums;
}
