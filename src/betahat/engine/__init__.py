"""Estimation: from a model's columns to its Solution. Only this package calls the fit kernels.

A single fit runs `row_source` -> `moment_reader` -> `moments` -> `solver` -> `solution`, then
`covariance` for robust standard errors. `streaming` and `ar1` build their own `MomentMatrix` and
call the same `solver.solve_moments`. `batch` runs many fits in one kernel call.
"""
