"""Robust standard errors, AR(1) estimators and diagnostics. Each time includes the fit."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import betahat as bh
from cases import BenchmarkCase, parametrize_cases
from external_peers import make_fixest_peers
from implementations import make_implementations, select_formats
from regression_data import generate_normal_data

sm = pytest.importorskip("statsmodels.api")
sm_diagnostic = pytest.importorskip("statsmodels.stats.diagnostic")
sm_influence = pytest.importorskip("statsmodels.stats.outliers_influence")
sm_rolling = pytest.importorskip("statsmodels.regression.rolling")
sm_stattools = pytest.importorskip("statsmodels.stats.stattools")

ROW_COUNTS = {"1M": 1_000_000, "10M": 10_000_000}
REGRESSOR_COUNT = 5
CLUSTER_COUNT = 10_000
NEWEY_WEST_LAG_COUNT = 10
WINDOW_SIZE = 252


def generate_autocorrelated_data(row_count):
    """Return normal data, with additional AR(1) noise whose autocorrelation is 0.6."""
    data = generate_normal_data(row_count, REGRESSOR_COUNT)
    ar1_noise = lfilter([1], [1, -0.6], np.random.default_rng(3).standard_normal(row_count))
    return replace(data, y=data.y + 3 * ar1_noise)


def generate_cluster_ids(data):
    return np.random.default_rng(4).integers(0, CLUSTER_COUNT, len(data.y))


def get_slopes(fit):
    return fit.params[1:]


def get_slope_standard_errors(fit):
    return fit.bse[1:]


def get_window_standard_errors(fits):
    """Return the standard errors of the slopes in the full windows."""
    return fits.bse[WINDOW_SIZE - 1 :, 1:]


def make_statsmodels_peer(compute_output):
    """Return the implementation that times `compute_output(y, X)`, with an intercept in X."""

    def prepare_call(data):
        X = sm.add_constant(data.X)
        return lambda: compute_output(data.y, X)

    return {"statsmodels": prepare_call}


def fit_statsmodels_ar1(y, X):
    return get_slopes(sm.GLSAR(y, X, rho=1).iterative_fit())  # an integer rho is the AR order


def fit_statsmodels_newey_west(y, X):
    cov_options = {"maxlags": NEWEY_WEST_LAG_COUNT, "use_correction": True}
    return get_slope_standard_errors(sm.OLS(y, X).fit(cov_type="HAC", cov_kwds=cov_options))


def fit_statsmodels_rolling(y, X):
    fits = sm_rolling.RollingOLS(y, X, window=WINDOW_SIZE).fit(cov_type="HC0")
    return get_window_standard_errors(fits)


def run_statsmodels_diagnostic(compute_diagnostic, y, X):
    return compute_diagnostic(sm.OLS(y, X).fit())


def compute_statsmodels_vifs(fit):
    slope_indices = range(1, REGRESSOR_COUNT + 1)
    return [sm_influence.variance_inflation_factor(fit.model.exog, j) for j in slope_indices]


def prepare_polars_ds(data, cov):
    pds = pytest.importorskip("polars_ds")
    frame = data.to_polars()
    expression = pds.lin_reg_report(
        *data.regressor_names, target="y", add_bias=True, std_err=cov.lower()
    )

    def compute_standard_errors():
        report = frame.select(expression.alias("report")).unnest("report")
        return report[:REGRESSOR_COUNT, 2].to_numpy()  # column 2 has the standard errors

    return compute_standard_errors


def make_robust_fixest_peers(vcov):
    def build_model(data):
        return data.formula, data.to_pandas().assign(g=generate_cluster_ids(data))

    return make_fixest_peers(build_model, "se", vcov=vcov)


def prepare_clustered_arrays(data):
    cov = bh.Cluster(generate_cluster_ids(data))
    return lambda: bh.ols(data.y, data.X, cov=cov).bse[1:]


def prepare_clustered_polars(data):
    frame = data.to_polars().with_columns(g=pl.Series(generate_cluster_ids(data)))
    return lambda: bh.ols(data.formula, frame, cov=bh.Cluster("g")).bse[1:]


# Each diagnostic as a function of a betahat fit, and as a function of a statsmodels fit.
DIAGNOSTICS = {
    "durbin_watson": (
        lambda fit: bh.durbin_watson(fit).statistic,
        lambda fit: sm_stattools.durbin_watson(fit.resid),
    ),
    "breusch_godfrey": (
        lambda fit: bh.breusch_godfrey(fit).statistic,
        lambda fit: sm_diagnostic.acorr_breusch_godfrey(fit, nlags=1)[0],
    ),
    "breusch_pagan": (
        lambda fit: bh.breusch_pagan(fit).statistic,
        lambda fit: sm_diagnostic.het_breuschpagan(fit.resid, fit.model.exog)[0],
    ),
    "white": (
        lambda fit: bh.white(fit).statistic,
        lambda fit: sm_diagnostic.het_white(fit.resid, fit.model.exog)[0],
    ),
    "reset": (
        lambda fit: bh.reset(fit).statistic,
        lambda fit: sm_diagnostic.linear_reset(fit, use_f=True).statistic,
    ),
    "jarque_bera": (
        lambda fit: bh.jarque_bera(fit).statistic,
        lambda fit: sm_stattools.jarque_bera(fit.resid)[0],
    ),
    "vif": (lambda fit: bh.vif(fit)[1:], compute_statsmodels_vifs),
    "influence": (
        lambda fit: bh.influence(fit).cooks_distance[:99],
        lambda fit: fit.get_influence().cooks_distance[0][:99],
    ),
}


def generate_ar1_cases(size_label, build_data):
    for estimator in (bh.cochrane_orcutt, bh.prais_winsten):
        yield BenchmarkCase(
            name=f"{estimator.__name__}, {size_label}",
            build_data=build_data,
            betahat=make_implementations(estimator, get_slopes),
            peers=make_statsmodels_peer(fit_statsmodels_ar1),
            rtol=1e-4,
        )


def generate_covariance_cases(size_label, build_data):
    for cov in ("HC1", "HC3"):
        peers = {"polars-ds": partial(prepare_polars_ds, cov=cov)}
        if cov == "HC1":
            peers |= make_robust_fixest_peers("hetero")
        yield BenchmarkCase(
            name=f"{cov}, {size_label}",
            build_data=build_data,
            betahat=make_implementations(bh.ols, get_slope_standard_errors, cov=cov),
            peers=peers,
        )
    yield BenchmarkCase(
        name=f"Newey-West, {size_label}",
        build_data=build_data,
        betahat=make_implementations(
            bh.ols, get_slope_standard_errors, cov=bh.NeweyWest(NEWEY_WEST_LAG_COUNT)
        ),
        peers=make_statsmodels_peer(fit_statsmodels_newey_west),
    )
    yield BenchmarkCase(
        name=f"10,000 clusters, {size_label}",
        build_data=build_data,
        betahat={"C order": prepare_clustered_arrays, "polars": prepare_clustered_polars},
        peers=make_robust_fixest_peers({"CRV1": "g"}),
    )


def generate_diagnostic_cases(size_label, build_data):
    for name, (compute_with_betahat, compute_with_statsmodels) in DIAGNOSTICS.items():
        implementations = make_implementations(bh.ols, compute_with_betahat)
        case = BenchmarkCase(
            name=f"{name}, {size_label}",
            build_data=build_data,
            betahat=select_formats(implementations, "C order", "polars"),
        )
        if size_label == "1M":
            run_diagnostic = partial(run_statsmodels_diagnostic, compute_with_statsmodels)
            yield replace(case, peers=make_statsmodels_peer(run_diagnostic))
        else:
            # statsmodels takes minutes at 10M rows, so compare with betahat's time at 1M.
            yield replace(case, baseline_name=f"{name}, 1M")


def generate_cases():
    for size_label, row_count in ROW_COUNTS.items():
        build_data = partial(generate_autocorrelated_data, row_count)
        yield from generate_ar1_cases(size_label, build_data)
        yield from generate_covariance_cases(size_label, build_data)
        yield from generate_diagnostic_cases(size_label, build_data)
    yield BenchmarkCase(
        name="rolling HC0, 50k",
        build_data=partial(generate_autocorrelated_data, 50_000),
        betahat=make_implementations(
            bh.rolling, get_window_standard_errors, window=WINDOW_SIZE, cov="HC0"
        ),
        peers=make_statsmodels_peer(fit_statsmodels_rolling),
    )


@parametrize_cases(generate_cases())
def test_inference(run_benchmark, case, implementation_name):
    run_benchmark(case, implementation_name)
