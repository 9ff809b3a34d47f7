/* Strings are rows of STRATA_STRING_SIZE bytes. One ends at its first NUL, or else before the row's last byte. */

typedef struct { char text[STRATA_STRING_SIZE]; } strata_string;

static inline int32_t strata_length(strata_string s) {
    int32_t n = 0;
    while (n < STRATA_STRING_SIZE - 1 && s.text[n]) n++;
    return n;
}

/* Negative, zero or positive, by bytes, which for UTF-8 is by code points. */
static inline int strata_compare(strata_string a, strata_string b) { return strncmp(a.text, b.text, STRATA_STRING_SIZE - 1); }

/* Byte i, or 0 outside the string. */
static inline uint8_t strata_byte(strata_string s, ptrdiff_t i) { return i >= 0 && i < strata_length(s) ? (uint8_t)s.text[i] : 0; }

/* The string of one byte, which for 0 is empty. */
static inline strata_string strata_char(uint8_t byte) {
    strata_string s = {{0}};
    if (STRATA_STRING_SIZE > 1) memcpy(s.text, &byte, 1);
    return s;
}

/* What does not fit is cut off, so a formula checks the lengths first. */
static inline strata_string strata_concat(strata_string a, strata_string b) {
    strata_string s = {{0}};
    const int32_t n = strata_length(a);
    memcpy(s.text, a.text, (size_t)n);
    memcpy(s.text + n, b.text, (size_t)strata_min_i32(strata_length(b), STRATA_STRING_SIZE - 1 - n));
    return s;
}
