/* Element types that C lacks. A narrow float or a packed integer is held as its bits. */

typedef struct { float real, imag; } strata_c64;

typedef struct { double real, imag; } strata_c128;

static inline strata_c64 strata_complex_f32(float real, float imag) { return (strata_c64){real, imag}; }

static inline strata_c128 strata_complex_f64(double real, double imag) { return (strata_c128){real, imag}; }

/* Element i of an array packed as in ONNX's raw_data: `bits` each, lowest bits first. */
static inline uint8_t strata_get_bits(const uint8_t *array, ptrdiff_t i, unsigned bits) {
    const uint8_t *byte = array + (size_t)i / 8 * bits + (size_t)i % 8 * bits / 8;
    const unsigned shift = (unsigned)((size_t)i % 8) * bits % 8;
    const unsigned window = shift + bits > 8 ? byte[0] | (unsigned)byte[1] << 8 : byte[0];
    return (uint8_t)(window >> shift & ((1u << bits) - 1));
}

static inline void strata_set_bits(uint8_t *array, ptrdiff_t i, unsigned bits, uint8_t value) {
    uint8_t *byte = array + (size_t)i / 8 * bits + (size_t)i % 8 * bits / 8;
    const unsigned shift = (unsigned)((size_t)i % 8) * bits % 8;
    const unsigned kept = ~(((1u << bits) - 1) << shift), placed = (unsigned)value << shift;
    byte[0] = (uint8_t)((byte[0] & kept) | placed);
    if (shift + bits > 8) byte[1] = (uint8_t)((byte[1] & kept >> 8) | placed >> 8);
}

/* Clears the bits that fill up the last byte of a packed array. */
static inline void strata_clear_padding(uint8_t *array, ptrdiff_t count, unsigned bits) {
    const unsigned used = (unsigned)((size_t)count % 8) * bits;
    if (used % 8) array[(size_t)count / 8 * bits + used / 8] &= (uint8_t)((1u << used % 8) - 1);
}

static inline int8_t strata_sign_extend(uint8_t value, unsigned bits) {
    return (int8_t)((value ^ 1 << (bits - 1)) - (1 << (bits - 1)));
}

/* What a narrow float format does with its highest codes, and with the code of -0. */
#define STRATA_IEEE 0 /* infinities, then NaNs */

#define STRATA_FN 1 /* one NaN of each sign, and no infinity */

#define STRATA_FNUZ 2 /* no infinity; the code of -0 is NaN */

#define STRATA_FINITE 3 /* only numbers */

/* A float of e exponent bits and m mantissa bits. */
static inline float strata_decode(uint32_t code, int e, int m, int kind) {
    const uint32_t top = (1u << (e + m)) - 1, magnitude = code & top, sign = code >> (e + m) << 31;
    const int bias = (1 << (e - 1)) - (kind != STRATA_FNUZ);
    if (kind == STRATA_FNUZ ? code == top + 1 : kind == STRATA_FN && magnitude == top) return NAN;
    if (kind == STRATA_IEEE && magnitude >> m == top >> m) return strata_f32_from_bits(sign | 0x7f800000u | magnitude << (23 - m));
    if (magnitude >> m || e == 8) return strata_f32_from_bits(sign | ((magnitude << (23 - m)) + ((uint32_t)(127 - bias) << 23)));
    return strata_f32_from_bits(sign | strata_bits_f32((float)magnitude * strata_f32_from_bits((uint32_t)(128 - bias - m) << 23)));
}

/* Rounds to the nearest, ties to even. What is too large becomes infinity, else NaN, else the largest number. */
static inline uint32_t strata_encode(float x, int e, int m, int kind) {
    const uint32_t bits = strata_bits_f32(x), top = (1u << (e + m)) - 1, sign = bits >> 31 << (e + m), infinity = top >> m << m;
    const int bias = (1 << (e - 1)) - (kind != STRATA_FNUZ), own = (int)(bits >> 23 & 255), exponent = (own ? own : 1) - 127 + bias;
    const uint32_t significand = (bits & 0x7fffffu) | (own ? 0x800000u : 0);
    const int below = exponent < 1 ? 1 - exponent : 0, dropped = 23 - m + (below < m + 2 ? below : m + 2);
    uint32_t code = (significand + (1u << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    code += exponent > 1 ? (uint32_t)(exponent - 1) << m : 0;
    if (kind == STRATA_FINITE) return x != x ? sign ^ (top + 1) : sign | (code < top ? code : top);
    if (kind == STRATA_FNUZ) return code > top ? top + 1 : code ? sign | code : 0;
    if (kind == STRATA_FN) return sign | (code < top ? code : top);
    return sign | (x != x ? infinity | 1u << (m - 1) : code < infinity ? code : infinity);
}

/* A double as a float whose last bit is set if any were lost, so that rounding it again rounds the double. */
static inline float strata_round_to_odd(double x) {
    const float rounded = (float)x;
    if ((double)rounded == x || x != x) return rounded;
    return strata_f32_from_bits((strata_bits_f32(rounded) - (fabs((double)rounded) > fabs(x))) | 1);
}

/* float8e8m0 is a power of two, or NaN. */
static inline float strata_decode_e8m0(uint8_t code) {
    return code == 255 ? NAN : strata_f32_from_bits(code ? (uint32_t)code << 23 : 0x400000u);
}

static inline uint8_t strata_encode_e8m0(float x) {
    const uint32_t bits = strata_bits_f32(x);
    return (uint8_t)(!(x > 0) || bits >= 0x7f800000u ? 255 : bits < 0x800000u ? bits > 0x400000u : (bits + 0x400000u) >> 23);
}
