/* The dot products of AVX-VNNI. Neither saturates. */

#ifndef __AVXVNNI__
#error "This file was generated for x86-64-v3-vnni: build it with -march=x86-64-v3 -mavxvnni, or -march=native on such a machine."
#endif
#define STRATA_VNNI(name, sums, a, b) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))

/* Adds to each lane the products of its two int16 in a with those in b. */
STRATA_INLINE strata_i32v strata_add_pairs_i32v(strata_i32v sums, strata_i32v a, strata_i32v b) {
    STRATA_VNNI("vpdpwssd", sums, a, b);
    return sums;
}
