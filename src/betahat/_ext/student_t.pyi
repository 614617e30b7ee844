import numpy as np
from numpy.typing import NDArray

def compute_two_sided_pvalues(
    t: NDArray[np.float64], df: NDArray[np.float64], output: NDArray[np.float64]
) -> None: ...
