"""The kernels that use SIMD lanes. As one module, they compile the code that they share once."""

cimport numpy as cnp

cnp.import_array()

# These are not named .pxi, because cython-lint checks only the style of such files.
include "row_kernels.pyx"
include "covariance_kernels.pyx"
include "batch_kernels.pyx"
