"""An estimator that is written against the interface alone works for every single fit."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.engine.covariance import registry
from betahat.engine.covariance.base import CovarianceEstimator, MeatTerms
from betahat.engine.covariance.cluster import sum_cluster_scores


class AdjacentPeriodCovariance(CovarianceEstimator):
    """Sums the scores by period, and gives neighboring periods a weight of 1/2."""

    label = "Adjacent periods"

    def compute_meat(self, rows, scores):
        [periods] = sum_cluster_scores(rows, scores)
        distances = np.abs(np.subtract.outer(*periods.key_values * 2))
        return MeatTerms((periods.sums.T @ np.maximum(1 - distances / 2, 0) @ periods.sums)[None])


@pytest.fixture(autouse=True)
def replace_cluster_estimator(monkeypatch):
    monkeypatch.setattr(registry, "ClusteredCovariance", lambda names: AdjacentPeriodCovariance())


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    periods = rng.choice([0, 1, 2, 5, 6, 8, 9, 10], 200)
    return {"y": rng.normal(size=200), "x": rng.normal(size=200), "t": periods}


def compute_dense_standard_errors(y, X, periods):
    inverse = np.linalg.pinv(X)
    scores = inverse * (y - X @ inverse @ y)
    weights = np.maximum(1 - np.abs(np.subtract.outer(periods, periods)) / 2, 0)
    return np.sqrt(np.diag(scores @ weights @ scores.T) * len(y) / (len(y) - X.shape[1]))


@pytest.mark.parametrize("make_source", [dict, pl.LazyFrame])
def test_scores_are_labeled_by_cluster_in_any_row_order(panel, make_source):
    actual = bh.ols("y ~ x", make_source(panel), cov=bh.Cluster("t"))
    X = np.column_stack([np.ones(200), panel["x"]])
    assert actual.cov == "Adjacent periods"
    assert_allclose(actual.bse, compute_dense_standard_errors(panel["y"], X, panel["t"]), 1e-12)


def test_absorbed_levels_count_as_parameters_unless_the_estimator_discounts_them(panel):
    actual = bh.ols("y ~ x", panel, absorb="t", cov=bh.Cluster("t"))
    X = np.column_stack([panel["x"], panel["t"][:, None] == np.unique(panel["t"])])
    assert_allclose(actual.bse, compute_dense_standard_errors(panel["y"], X, panel["t"])[0], 1e-12)


def test_a_batch_rejects_an_estimator_without_a_kernel(panel):
    with pytest.raises(bh.InputError, match="does not support many fits"):
        bh.rolling("y ~ x", panel, window=50, cov=bh.Cluster("t"))
