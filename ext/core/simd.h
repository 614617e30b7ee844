/* The SIMD vector type and its intrinsics, which simd.pxd declares for Cython.
 *
 * LANES follows the target instruction set, unless the build defines it. A mask is a vec whose
 * lanes have all bits set or all clear. Only mask_and, mask_or, vector_select and is_all_true may
 * read one. mask_and(mask, v) is v in the true lanes and 0 in the others. */
#ifndef BETAHAT_SIMD_H
#define BETAHAT_SIMD_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#  if !defined(__GNUC__)
#    define LANES 1
#  elif defined(__AVX512F__)
#    define LANES 8
#  elif defined(__AVX2__)
#    define LANES 4
#  else
#    define LANES 2
#  endif
#endif

#if defined(__FMA__) || defined(__aarch64__)
#  define HAS_FMA 1
#else
#  define HAS_FMA 0
#endif

#if LANES == 8 || defined(__aarch64__)
#  define REGISTER_COUNT 32
#else
#  define REGISTER_COUNT 16
#endif

/* Whether to compile a copy of the batch kernels for each small column count. */
#ifndef SPECIALIZE_SMALL_FITS
#  define SPECIALIZE_SMALL_FITS 1
#endif

#ifdef __GNUC__
#  define INTRINSIC static inline __attribute__((always_inline))
#  define UNROLLED __attribute__((always_inline)) void
#  define OUTLINED __attribute__((noinline)) void
#  define prefetch(address) __builtin_prefetch(address)
#else
#  define INTRINSIC static __forceinline
#  define UNROLLED void
#  define OUTLINED void
#  define prefetch(address) ((void)0)
#endif

#if LANES == 1
typedef double vec;
typedef uint64_t vec_bits;
#  define LANE(v, i) (v)
#  define EACH_LANE(f) f(0)
#else
typedef double vec __attribute__((vector_size(8 * LANES), aligned(8)));
typedef uint64_t vec_bits __attribute__((vector_size(8 * LANES)));
#  define LANE(v, i) (v)[i]
#  if LANES == 2
#    define EACH_LANE(f) f(0), f(1)
#  elif LANES == 4
#    define EACH_LANE(f) f(0), f(1), f(2), f(3)
#  else
#    define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#  endif
#endif

/* NATIVE(op) names the x86 intrinsic of this width. Without it, operations are written by lane. */
#if LANES == 8 && defined(__AVX512F__)
#  define NATIVE(op) _mm512_##op##_pd
#elif LANES == 4 && defined(__AVX2__)
#  define NATIVE(op) _mm256_##op##_pd
#elif LANES == 2 && defined(__SSE2__)
#  define NATIVE(op) _mm_##op##_pd
#endif
#ifdef NATIVE
#  include <immintrin.h>
#endif
#define LANEWISE(f) { vec result = {EACH_LANE(f)}; return result; }

INTRINSIC vec_bits to_bits(vec v) { vec_bits b; memcpy(&b, &v, sizeof b); return b; }
INTRINSIC vec from_bits(vec_bits b) { vec v; memcpy(&v, &b, sizeof v); return v; }
INTRINSIC double get_lane(vec v, ptrdiff_t i) { return LANE(v, i); }

#define SPLAT(i) x
INTRINSIC vec splat(double x) LANEWISE(SPLAT)

#define DOUBLE_AT(i) *(const double *)(address + i * stride)
INTRINSIC vec load_doubles(const char *address, ptrdiff_t stride) LANEWISE(DOUBLE_AT)

#define FLOAT_AT(i) *(const float *)(address + i * stride)
INTRINSIC vec load_floats(const char *address, ptrdiff_t stride) LANEWISE(FLOAT_AT)

/* DEINTERLEAVE loads two adjacent doubles from each address AT(i), into lane i of *first and
 * *second. */
#if defined(NATIVE) && LANES >= 4
#  define LOAD_TWO_PAIRS(AT, i) _mm256_loadu2_m128d(AT((i + 2)), AT(i))
#  if LANES == 4
#    define LOAD_PAIRS(AT, i) LOAD_TWO_PAIRS(AT, i)
#  else
#    define LOAD_PAIRS(AT, i) \
        _mm512_insertf64x4(_mm512_castpd256_pd512(LOAD_TWO_PAIRS(AT, i)), \
                           LOAD_TWO_PAIRS(AT, (i + 4)), 1)
#  endif
#  define DEINTERLEAVE(AT) { vec even = LOAD_PAIRS(AT, 0), odd = LOAD_PAIRS(AT, 1); \
        *first = NATIVE(unpacklo)(even, odd); *second = NATIVE(unpackhi)(even, odd); }
#else
#  define DEINTERLEAVE(AT) { vec a = splat(0), b = a; \
        for (int i = 0; i < LANES; i++) { LANE(a, i) = AT(i)[0]; LANE(b, i) = AT(i)[1]; } \
        *first = a; *second = b; }
#endif

#define ROW_AT(i) ((const double *)(address + i * stride))
INTRINSIC void load_pair(
    const char *address, ptrdiff_t stride, vec *first, vec *second
) DEINTERLEAVE(ROW_AT)

#define ENTRY_AT(i) (table + codes[i] * stride)
INTRINSIC void gather_pair(
    const double *table, const int32_t *codes, ptrdiff_t stride, vec *first, vec *second
) DEINTERLEAVE(ENTRY_AT)

/* a b + c, rounded once where HAS_FMA. */
#if !HAS_FMA
INTRINSIC vec muladd(vec a, vec b, vec c) { return a * b + c; }
#elif defined(NATIVE)
INTRINSIC vec muladd(vec a, vec b, vec c) { return NATIVE(fmadd)(a, b, c); }
#else
#  define FMA(i) fma(LANE(a, i), LANE(b, i), LANE(c, i))
INTRINSIC vec muladd(vec a, vec b, vec c) LANEWISE(FMA)
#endif

#ifdef NATIVE
INTRINSIC vec vector_sqrt(vec v) { return NATIVE(sqrt)(v); }
#else
#  define SQRT(i) sqrt(LANE(v, i))
INTRINSIC vec vector_sqrt(vec v) LANEWISE(SQRT)
#endif

/* Adds the bit patterns as integers, for checksums. */
INTRINSIC vec add_bits(vec a, vec b) { return from_bits(to_bits(a) + to_bits(b)); }

INTRINSIC vec vector_abs(vec v) { return from_bits(to_bits(v) & 0x7fffffffffffffffULL); }

/* A positive normal v is get_mantissa(v) 2^get_exponent(v), with the mantissa in [1, 2). */
INTRINSIC vec get_mantissa(vec v) {
    return from_bits((to_bits(v) & 0x000fffffffffffffULL) | 0x3ff0000000000000ULL);
}
INTRINSIC vec get_exponent(vec v) {
    return from_bits((to_bits(v) >> 52) | 0x4330000000000000ULL) - (4503599627370496.0 + 1023);
}

#if LANES == 1
#  define MASK(condition) from_bits(-(vec_bits)(condition))
#else
#  define MASK(condition) from_bits((vec_bits)(condition))
#endif
INTRINSIC vec is_less(vec a, vec b) { return MASK(a < b); }
INTRINSIC vec is_less_equal(vec a, vec b) { return MASK(a <= b); }
INTRINSIC vec is_equal(vec a, vec b) { return MASK(a == b); }
INTRINSIC vec mask_and(vec a, vec b) { return from_bits(to_bits(a) & to_bits(b)); }
INTRINSIC vec mask_or(vec a, vec b) { return from_bits(to_bits(a) | to_bits(b)); }
INTRINSIC vec vector_select(vec mask, vec if_true, vec if_false) {
    return from_bits((to_bits(mask) & to_bits(if_true)) | (~to_bits(mask) & to_bits(if_false)));
}
INTRINSIC int is_all_true(vec mask) {
#if defined(NATIVE) && LANES < 8
    return NATIVE(movemask)(mask) == (1 << LANES) - 1;
#elif defined(NATIVE)
    return _mm512_movepi64_mask(_mm512_castpd_si512(mask)) == 0xff;
#else
    uint64_t all_true = 1;
    for (int i = 0; i < LANES; i++) all_true &= LANE(to_bits(mask), i);
    return (int)all_true;
#endif
}

#endif
