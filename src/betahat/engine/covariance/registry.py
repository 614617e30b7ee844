"""The estimator for each public option of `betahat.cov`."""

from collections.abc import Sequence

from betahat.cov import Cluster, Cov, NeweyWest
from betahat.engine.covariance.base import CovarianceEstimator
from betahat.engine.covariance.cluster import ClusteredCovariance
from betahat.engine.covariance.hac import NeweyWestCovariance
from betahat.engine.covariance.heteroskedastic import HeteroskedasticCovariance


def build_estimator(cov: Cov, key_names: Sequence[str]) -> CovarianceEstimator | None:
    """Return the estimator of `cov`, whose keys have `key_names`, or None if it is classical."""
    match cov:
        case "classical":
            return None
        case str():
            return HeteroskedasticCovariance(cov)
        case NeweyWest():
            return NeweyWestCovariance(cov.lags)
        case Cluster():
            return ClusteredCovariance(key_names)
    raise NotImplementedError(f"{cov!r} has no estimator.")
