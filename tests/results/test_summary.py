"""The summary labels a robust F, and explains every NaN standard error and F."""

import numpy as np
import pytest

import betahat as bh


def make_data(seed=0):
    rng = np.random.default_rng(seed)
    index = np.arange(100)
    columns = {name: rng.normal(size=100) for name in ("y", "a", "b", "c")}
    return columns | {"firm": index // 5, "year": index % 5, "third": index % 3, "row": index}


def format_summary(fit):
    """Return the summary with each run of whitespace replaced by one space."""
    return " ".join(fit.summary().split())


@pytest.mark.parametrize("cov", ["HC1", bh.NeweyWest(2), bh.Cluster("firm")], ids=repr)
def test_wald_f_is_labeled_and_separate_from_the_mean_squares(cov):
    fit = bh.ols("y ~ a + b", make_data(), cov=cov)
    lines = fit.summary().splitlines()
    assert f"Wald F {fit.fvalue:.7g} p of Wald F {fit.f_pvalue:.4g}" in format_summary(fit)
    assert any(line.endswith("Mean square") for line in lines)
    assert sum(f"{fit.fvalue:.7g}" in line for line in lines) == 1
    assert "NaN" not in fit.summary()
    assert "Wald F" in repr(bh.anova(fit))


def test_classical_f_stays_in_the_anova_table():
    fit = bh.ols("y ~ a + b", make_data())
    assert "Mean square F p" in format_summary(fit)
    assert "Wald" not in fit.summary() + repr(bh.anova(fit))


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("y ~ a + b + c", {"cov": bh.Cluster("third")}, "at least 4 clusters, and there are 3"),
        ("y ~ C(year)", {"cov": bh.Cluster("year")}, "the scores sum to 0 in every cluster"),
        ("y ~ C(year)", {"cov": bh.Cluster("year")}, "F is NaN: the covariance of the slopes"),
        ("y ~ I(row == 0) + I(row == 1)", {"cov": "HC1"}, "F is NaN: the covariance of the slopes"),
        ("y ~ 1", {"cov": "HC1"}, "F is NaN: the model has no slopes"),
        ("y ~ 1", {}, "F is NaN: the model has no slopes"),
        ("firm ~ a", {"cov": "HC1", "absorb": "firm"}, "F is NaN: the response does not vary"),
    ],
)
def test_nan_statistics_are_explained(formula, options, expected):
    assert expected in format_summary(bh.ols(formula, make_data(), **options))


def test_fama_macbeth_explains_too_few_periods():
    text = format_summary(bh.fama_macbeth("y ~ a + b + c", make_data(), by="third"))
    assert "Wald F NaN" in text
    assert "at least 4 periods, and there are 3" in text


def test_summary_reports_the_singleton_count():
    fit = bh.ols("y ~ a", make_data(), absorb=np.minimum(np.arange(100), 3))
    assert "Singletons: 3." in fit.summary()
