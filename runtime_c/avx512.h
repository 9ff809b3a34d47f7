/* AVX-512 vectors, through GCC's vector types and built-ins, which clang has too. */

#if !defined(__AVX512F__) || !defined(__AVX512DQ__)
#error "This file was generated for x86-64-v4: build it with -march=x86-64-v4, or -march=native on such a machine."
#endif
#define STRATA_LANES 16

/* Moves the first n lanes. The others load as zero, and their memory is not touched. */
STRATA_INLINE strata_f32v strata_load_first_f32v(const float *p, ptrdiff_t n) {
    return __builtin_ia32_loadups512_mask(p, (strata_f32v){0}, (unsigned short)((1u << n) - 1));
}

STRATA_INLINE void strata_store_first_f32v(float *p, strata_f32v v, ptrdiff_t n) {
    __builtin_ia32_storeups512_mask(p, v, (unsigned short)((1u << n) - 1));
}

STRATA_INLINE strata_f32v strata_fma_f32v(strata_f32v a, strata_f32v b, strata_f32v c) {
#ifdef __clang__
    return a * b + c;
#else
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
#endif
}

#define STRATA_ROUND "vrndscaleps"

/* The length of an array that a mask touches part of. clang needs one, and gcc warns if it passes an object's end. */
#ifdef __clang__
#define STRATA_SOME 16
#else
#define STRATA_SOME
#endif

/* Defines the widening load and the narrowing store of an element type. */
#define STRATA_NARROW(load, store, element, widen, narrow) \
    STRATA_INLINE strata_i32v load(const element *p, ptrdiff_t n) { \
        strata_i32v v; \
        if (__builtin_constant_p(n) && n == STRATA_LANES) __asm__(widen " %1, %0" : "=v"(v) : "m"(*(const element(*)[16])p)); \
        else if (__builtin_constant_p(n) && n == 8) __asm__(widen " %1, %t0" : "=v"(v) : "m"(*(const element(*)[8])p)); \
        else __asm__(widen " %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const element(*)[STRATA_SOME])p), "Yk"((unsigned short)((1u << n) - 1))); \
        return v; \
    } \
    STRATA_INLINE void store(element *p, strata_i32v v, ptrdiff_t n) { \
        if (__builtin_constant_p(n) && n == STRATA_LANES) __asm__(narrow " %1, %0" : "=m"(*(element(*)[16])p) : "v"(v)); \
        else if (__builtin_constant_p(n) && n == 8) __asm__(narrow " %t1, %0" : "=m"(*(element(*)[8])p) : "v"(v)); \
        else __asm__(narrow " %1, %0%{%2%}" : "+m"(*(element(*)[STRATA_SOME])p) : "v"(v), "Yk"((unsigned short)((1u << n) - 1))); \
    }

STRATA_NARROW(strata_load_i8v, strata_store_i8v, int8_t, "vpmovsxbd", "vpmovdb")

STRATA_NARROW(strata_load_u8v, strata_store_u8v, uint8_t, "vpmovzxbd", "vpmovdb")

STRATA_NARROW(strata_load_i16v, strata_store_i16v, int16_t, "vpmovsxwd", "vpmovdw")

STRATA_NARROW(strata_load_u16v, strata_store_u16v, uint16_t, "vpmovzxwd", "vpmovdw")
