"""The public options for `cov=`. `betahat.engine.covariance` has an estimator for each."""

from dataclasses import dataclass
from typing import Any, Literal

from betahat.errors import InputError
from betahat.validation import validate_integer


class CovarianceOption:
    """The base class of the options that have parameters."""

    @property
    def keys(self) -> list[Any]:
        """The cluster keys that the estimator needs, each a column or its name."""
        return []


@dataclass(frozen=True)
class NeweyWest(CovarianceOption):
    """The heteroskedasticity- and autocorrelation-consistent covariance, with Bartlett weights.

    Args:
        lags: The largest lag, in periods. The default is floor(4 (nobs / 100)^(2/9)).
    """

    lags: int | None = None

    def __post_init__(self) -> None:
        if self.lags is not None:
            object.__setattr__(self, "lags", validate_integer(self.lags, "lags", minimum=0))


@dataclass(frozen=True, eq=False, repr=False)
class Cluster(CovarianceOption):
    """The cluster-robust covariance, which allows any correlation within a cluster.

    Args:
        key: The cluster of each row, as a column or its name.
        key2: A second key, for two-way clustering.
    """

    key: Any
    key2: Any = None

    def __post_init__(self) -> None:
        if self.key is None:
            raise InputError("Cluster needs a key: a column, or its name.")

    @property
    def keys(self) -> list[Any]:
        """The one or two cluster keys."""
        return [self.key] if self.key2 is None else [self.key, self.key2]

    def __repr__(self) -> str:
        labels = (repr(key) if isinstance(key, str) else "<column>" for key in self.keys)
        return f"Cluster({', '.join(labels)})"


type Cov = Literal["classical", "HC0", "HC1", "HC2", "HC3"] | CovarianceOption

_NAMED_OPTIONS = ("classical", "HC0", "HC1", "HC2", "HC3")


def check_cov(cov: object) -> None:
    if not (cov in _NAMED_OPTIONS if isinstance(cov, str) else isinstance(cov, CovarianceOption)):
        raise InputError(
            "cov must be 'classical', 'HC0' to 'HC3', bh.NeweyWest(lags) or bh.Cluster(key), not "
            f"{cov!r}."
        )


def get_key_arguments(cov: Cov) -> list[Any]:
    """Return the columns or column names that `cov` clusters by."""
    return [] if isinstance(cov, str) else cov.keys
