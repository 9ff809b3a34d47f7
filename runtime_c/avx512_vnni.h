/* The dot products of AVX-512 VNNI. Neither saturates. */

#ifndef __AVX512VNNI__
#error "This file was generated for x86-64-v4-vnni: build it with -march=x86-64-v4 -mavx512vnni, or -march=native on such a machine."
#endif
#define STRATA_VNNI(name, sums, a, b) __asm__("" name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))

/* Adds to each lane the products of its two int16 in a with those in b. */
STRATA_INLINE strata_i32v strata_add_pairs_i32v(strata_i32v sums, strata_i32v a, strata_i32v b) {
    STRATA_VNNI("vpdpwssd", sums, a, b);
    return sums;
}
