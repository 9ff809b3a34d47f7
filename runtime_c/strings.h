/* Strings are rows of STRATA_STRING_SIZE bytes. One ends at its first NUL, or else before the row's last byte. */

typedef struct { char text[STRATA_STRING_SIZE]; } strata_string;

static inline int32_t strata_length(strata_string s) {
    const char *end = (const char *)memchr(s.text, 0, STRATA_STRING_SIZE - 1);
    return end ? (int32_t)(end - s.text) : STRATA_STRING_SIZE - 1;
}

/* Negative, zero or positive, by bytes, which for UTF-8 is by code points. */
static inline int strata_compare(strata_string a, strata_string b) { return strncmp(a.text, b.text, STRATA_STRING_SIZE - 1); }

/* Byte i, which is 0 at the string's end, and means nothing past it. As a macro, it does not copy the row. */
#define strata_byte(s, i) ((uint8_t)((size_t)(i) < STRATA_STRING_SIZE - 1 ? (s).text[i] : 0))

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

/* Bytes [start, stop), as far as the string has them. */
static inline strata_string strata_substring(strata_string s, ptrdiff_t start, ptrdiff_t stop) {
    strata_string part = {{0}};
    const ptrdiff_t first = start < 0 ? 0 : start, n = strata_length(s);
    for (ptrdiff_t i = first; i < stop && i < n; i++) part.text[i - first] = s.text[i];
    return part;
}

/* As much of a C string as fits. */
static inline strata_string strata_row(const char *text) {
    strata_string s = {{0}};
    for (int i = 0; i < STRATA_STRING_SIZE - 1 && text[i]; i++) s.text[i] = text[i];
    return s;
}

static inline strata_string strata_digits(uint64_t n) {
    char text[21] = {0}, *first = text + 20;
    do *--first = (char)('0' + n % 10); while (n /= 10);
    return strata_row(first);
}

/* Writes eight significant digits into 32 bytes, with '.' whatever the locale's decimal point is. */
#include <stdio.h>
static inline char *strata_print_float(char *text, double x) {
    if (!isfinite(x)) return strcpy(text, isnan(x) ? "NaN" : x < 0 ? "-INF" : "INF");
    snprintf(text, 32, "%.8g", x);
    char *point = text + strspn(text, "-+e0123456789");
    if (*point) {
        const char *fraction = point + strcspn(point, "0123456789");
        memmove(point + 1, fraction, strlen(fraction) + 1);
        *point = '.';
    }
    return text;
}

static inline strata_string strata_float_text(double x) {
    char text[32];
    return strata_row(strata_print_float(text, x));
}

/* The length of that text, before it is cut to a row. */
static inline int32_t strata_float_width(double x) {
    char text[32];
    return (int32_t)strlen(strata_print_float(text, x));
}

/* Where a number's digits start, after white space and a sign. It also makes sure that the row ends in a NUL. */
static inline const char *strata_after_sign(strata_string *s, int *negative) {
    s->text[STRATA_STRING_SIZE - 1] = 0;
    const char *p = s->text + strspn(s->text, " \t\n\v\f\r");
    *negative = *p == '-';
    return p + (*p == '-' || *p == '+');
}

/* Whether the text starts with a word of lower-case letters and digits, in either case. */
static inline int strata_starts_with(const char *text, const char *word) {
    for (; *word; text++, word++) {
        if (*text != *word && (*word < 'a' || *text != *word - 'a' + 'A')) return 0;
    }
    return 1;
}

/* Whether it starts with a decimal number, "inf" or "nan". */
static inline uint8_t strata_is_float(strata_string s) {
    int negative;
    const char *p = strata_after_sign(&s, &negative);
    if (strata_starts_with(p, "inf") || strata_starts_with(p, "nan")) return 1;
    return !strata_starts_with(p, "0x") && strspn(p + (*p == '.'), "0123456789") > 0;
}

/* That number, or 0. strtod gets digits and an exponent, but no decimal point, which the locale could change. */
#include <stdio.h>
#include <stdlib.h>
static inline double strata_parse_float(strata_string s) {
    char plain[STRATA_STRING_SIZE + 24];
    int negative, n = 0, point = 0;
    long scale = 0, exponent = 0;
    const char *p = strata_after_sign(&s, &negative);
    if (!strata_is_float(s)) return 0;
    if (*p > '9') return strata_starts_with(p, "nan") ? NAN : negative ? -INFINITY : INFINITY;
    for (; (*p >= '0' && *p <= '9') || (*p == '.' && !point); p++) {
        scale -= point;
        if (*p == '.') point = 1; else plain[n++] = *p;
    }
    if (strata_starts_with(p, "e")) {
        const char *digit = p + 1 + (p[1] == '-' || p[1] == '+');
        for (; *digit >= '0' && *digit <= '9' && exponent < 100000000; digit++) exponent = 10 * exponent + *digit - '0';
        scale += p[1] == '-' ? -exponent : exponent;
    }
    snprintf(plain + n, 24, "e%ld", scale);
    return (negative ? -1 : 1) * strtod(plain, NULL);
}

/* Reads the integer that it starts with. Gives 0 if there is none, or if the magnitude is past 64 bits. */
static inline int strata_scan_integer(strata_string s, uint64_t *magnitude, int *negative) {
    const char *first = strata_after_sign(&s, negative), *p = first;
    for (*magnitude = 0; *p >= '0' && *p <= '9'; p++) {
        if (*magnitude > (UINT64_MAX - (uint64_t)(*p - '0')) / 10) return 0;
        *magnitude = 10 * *magnitude + (uint64_t)(*p - '0');
    }
    return p > first;
}

static inline uint8_t strata_is_integer(strata_string s, uint8_t is_signed) {
    uint64_t magnitude;
    int negative;
    return strata_scan_integer(s, &magnitude, &negative) && (!is_signed || magnitude <= (uint64_t)INT64_MAX + (uint64_t)negative);
}

/* That integer in two's complement, or 0. */
static inline uint64_t strata_parse_integer(strata_string s) {
    uint64_t magnitude;
    int negative;
    return !strata_scan_integer(s, &magnitude, &negative) ? 0 : negative ? 0 - magnitude : magnitude;
}
