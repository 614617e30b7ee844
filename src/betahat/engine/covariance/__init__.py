"""Robust covariance estimators.

To add one, subclass `base.CovarianceEstimator` in a new module, declare its public option in
`betahat.cov`, and connect the two in `registry.build_estimator`. `sandwich.apply_covariance` then
applies it to any single fit, in memory or streamed.
"""
