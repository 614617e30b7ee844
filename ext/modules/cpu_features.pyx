"""Detects the SIMD instruction sets that the CPU and the operating system support."""

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #define CPU_HAS(feature) __builtin_cpu_supports(feature)
    #else
    #define CPU_HAS(feature) 0
    #endif
    #define CPU_AVX2 (CPU_HAS("avx2") && CPU_HAS("fma") && CPU_HAS("bmi") && CPU_HAS("bmi2"))
    #define CPU_AVX512 (CPU_AVX2 && CPU_HAS("avx512f") && CPU_HAS("avx512dq") \
                        && CPU_HAS("avx512vl") && CPU_HAS("avx512bw") && CPU_HAS("avx512cd"))
    """
    bint CPU_AVX2
    bint CPU_AVX512


def get_simd_levels():
    """Return the supported SIMD levels, slowest first."""
    simd_levels = ["baseline"]
    if CPU_AVX2:
        simd_levels.append("avx2")
    if CPU_AVX512:
        simd_levels.append("avx512")
    return simd_levels
