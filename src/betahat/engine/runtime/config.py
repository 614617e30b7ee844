"""The report of the runtime configuration."""

from betahat.engine.runtime.kernels import AVAILABLE_SIMD_LEVELS, SIMD_LEVEL
from betahat.engine.runtime.threads import get_blas_controller, get_thread_count


def show_config() -> None:
    """Print the active and available SIMD levels, the thread count and the BLAS libraries."""
    print(f"SIMD:    {SIMD_LEVEL} (available: {', '.join(AVAILABLE_SIMD_LEVELS)})")
    print(f"Threads: {get_thread_count()}")
    blas_descriptions = [
        f"{library['internal_api']} {library['version']} ({library.get('architecture', 'generic')})"
        for library in get_blas_controller().info()
    ]
    print(f"BLAS:    {', '.join(blas_descriptions) or 'the system library'}")
