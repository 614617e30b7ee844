"""Linear regression with full inference, at memory speed and at the accuracy limit."""

from importlib import import_module
from types import ModuleType

from betahat.analysis.diagnostics.autocorrelation import (
    DurbinWatson,
    breusch_godfrey,
    durbin_h,
    durbin_watson,
    durbin_watson_bounds,
)
from betahat.analysis.diagnostics.diagnose import diagnose
from betahat.analysis.diagnostics.influence import Influence, condition_number, influence, vif
from betahat.analysis.diagnostics.specification import breusch_pagan, jarque_bera, reset, white
from betahat.analysis.interpretation.anova import anova, compare
from betahat.analysis.interpretation.correlation import (
    correlation,
    omitted_variable_bias,
    partial_correlation,
    standardized,
)
from betahat.analysis.interpretation.effects import (
    elasticity,
    marginal_effect,
    percent_effect,
    turning_point,
)
from betahat.analysis.interpretation.retransformation import level_rsquared, predict_level
from betahat.analysis.regression_table import table
from betahat.analysis.time_series.forecast import forecast
from betahat.analysis.time_series.multipliers import Multipliers, multipliers
from betahat.cov import Cluster, NeweyWest
from betahat.engine.batch.records import Status
from betahat.engine.runtime.config import show_config
from betahat.engine.runtime.threads import set_threads, threads
from betahat.errors import (
    AliasedWarning,
    IndefiniteWarning,
    InputError,
    InputTypeError,
    LevelSpellingWarning,
    ShortWindowWarning,
)
from betahat.models.accumulator import Accumulator
from betahat.models.ar1 import cochrane_orcutt, prais_winsten
from betahat.models.groups import fama_macbeth, ols_by, ols_many
from betahat.models.ols import ols
from betahat.models.windows import expanding, rolling
from betahat.results.ar1 import AR1Fit
from betahat.results.batch_hypotheses import BatchTest
from betahat.results.estimate import Estimate, Estimates, Prediction, Test
from betahat.results.fama_macbeth import FamaMacBethFit
from betahat.results.fit import Fit
from betahat.results.fits import Fits
from betahat.results.table import Table

__version__ = "0.1.0"

__all__ = [
    "AR1Fit",
    "Accumulator",
    "AliasedWarning",
    "BatchTest",
    "Cluster",
    "DurbinWatson",
    "Estimate",
    "Estimates",
    "FamaMacBethFit",
    "Fit",
    "Fits",
    "IndefiniteWarning",
    "Influence",
    "InputError",
    "InputTypeError",
    "LevelSpellingWarning",
    "Multipliers",
    "NeweyWest",
    "Prediction",
    "ShortWindowWarning",
    "Status",
    "Table",
    "Test",
    "anova",
    "breusch_godfrey",
    "breusch_pagan",
    "cochrane_orcutt",
    "compare",
    "condition_number",
    "correlation",
    "diagnose",
    "durbin_h",
    "durbin_watson",
    "durbin_watson_bounds",
    "elasticity",
    "expanding",
    "fama_macbeth",
    "forecast",
    "influence",
    "jarque_bera",
    "level_rsquared",
    "marginal_effect",
    "multipliers",
    "ols",
    "ols_by",
    "ols_many",
    "omitted_variable_bias",
    "partial_correlation",
    "percent_effect",
    "prais_winsten",
    "predict_level",
    "reset",
    "rolling",
    "set_threads",
    "show_config",
    "standardized",
    "table",
    "threads",
    "turning_point",
    "vif",
    "white",
]


def __getattr__(name: str) -> ModuleType:
    """`betahat.plot`, `betahat.polars` and `betahat.sklearn` are imported on demand."""
    if name in ("plot", "polars", "sklearn"):
        return import_module(f"betahat.{name}")
    raise AttributeError(f"module 'betahat' has no attribute {name!r}")
