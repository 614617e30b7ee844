"""SIMD dispatch, threads and deterministic parallel reduction."""
