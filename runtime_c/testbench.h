/* What a testbench compares with. It prints no floats, since small C libraries cannot. */

/* Gives element n of a tensor as a number. */
typedef double strata_reader(const void *data, size_t n);

#define STRATA_READER(name, type) \
    static double name(const void *data, size_t n) { return (double)((const type *)data)[n]; }

/* Element n of a tensor whose elements have at most 8 bits, lowest bits first. */
static unsigned strata_bits_at(const void *data, size_t n, unsigned bits) {
    const uint8_t *const byte = (const uint8_t *)data + n * bits / 8;
    const unsigned shift = (unsigned)(n * bits % 8), next = shift + bits > 8 ? byte[1] : 0;
    return (byte[0] | next << 8) >> shift & ((1u << bits) - 1);
}

/* A float of 16 bits, of which `bits` are its fraction. */
static double strata_short_float(unsigned x, int bits) {
    const int top = (1 << (15 - bits)) - 1, exponent = (int)(x >> bits) & top, fraction = (int)x & ((1 << bits) - 1);
    const double size = exponent == top ? (fraction ? (double)NAN : (double)INFINITY)
        : ldexp(fraction + (exponent ? 1 << bits : 0), (exponent ? exponent : 1) - top / 2 - bits);
    return x >> 15 ? -size : size;
}

static double strata_read_f16(const void *data, size_t n) { return strata_short_float(((const uint16_t *)data)[n], 10); }

static double strata_read_bf16(const void *data, size_t n) { return strata_short_float(((const uint16_t *)data)[n], 7); }

static int strata_differ(const char *what, size_t wrong, size_t count, size_t first) {
    if (!wrong) return 0;
    STRATA_PRINT("  %s: %lu of %lu differ, the first at index %lu\n", what, (unsigned long)wrong, (unsigned long)count,
                 (unsigned long)first);
    return 1;
}

/* Whether any of `count` items of `size` bytes differs. With `text`, an item ends at its NUL. */
static int strata_unequal(const char *what, const void *actual, const void *expected, size_t count, size_t size, int text) {
    size_t wrong = 0, first = 0;
    for (size_t n = 0; n < count; n++) {
        const char *const a = (const char *)actual + n * size, *const b = (const char *)expected + n * size;
        if ((text ? strncmp(a, b, size) : memcmp(a, b, size)) && !wrong++) first = n;
    }
    return strata_differ(what, wrong, count, first);
}

/* Whether any of `count` numbers from `start` on is off by more than `limit`. Rounding ties excuse that if the errors
 * are at most `largest`, and `mean` on average. */
static int strata_far(const char *what, strata_reader *read, const void *actual, const void *expected, size_t start,
                      size_t count, double limit, double largest, double mean) {
    size_t wrong = 0, first = 0;
    double total = 0;
    int excused = 1;
    for (size_t n = start; n < start + count; n++) {
        const double a = read(actual, n), b = read(expected, n);
        const double error = a == b || (a != a && b != b) ? 0 : a > b ? a - b : b - a;
        if (!(error <= limit) && !wrong++) first = n;
        excused &= error <= largest;
        total += error;
    }
    return strata_differ(what, excused && total <= mean * (double)count ? 0 : wrong, count, first);
}

static void *strata_aligned(unsigned char *memory, size_t alignment) {
    return memory + (alignment - (uintptr_t)memory % alignment) % alignment;
}

static void strata_print_count(uint64_t n) {
    if (n < 1000000000u) STRATA_PRINT("%12lu", (unsigned long)n);
    else STRATA_PRINT("%3lu%09lu", (unsigned long)(n / 1000000000u), (unsigned long)(n % 1000000000u));
}
