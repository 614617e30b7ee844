"""The data that each plot draws, and the escaping of its labels."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import betahat as bh
from samples import make_autocorrelated_data

matplotlib.use("Agg")
MATHTEXT_NAME = "_$a^$"


@pytest.fixture(autouse=True)
def render_and_close_figures():
    """Render each figure after the test, because invalid mathtext raises only on rendering."""
    yield
    for figure_number in pyplot.get_fignums():
        pyplot.figure(figure_number).canvas.draw()
    pyplot.close("all")


def make_data_frame(row_count=120):
    y, X = make_autocorrelated_data(row_count, 2)
    y[5] = np.nan
    columns = {
        "y": y + 30,
        MATHTEXT_NAME: X[:, 0],
        "b": X[:, 1],
        "g": np.resize(["p", "q", "q"], row_count),
    }
    return pd.DataFrame(columns | {"day": pd.date_range("2020", periods=row_count, freq="h")})


def get_band_y_values(ax, collection_index):
    return ax.collections[collection_index].get_paths()[0].vertices[:, 1]


def test_curve_and_bands_match_the_prediction():
    data = make_data_frame()
    _, ax = pyplot.subplots()
    fit = bh.ols(f"y ~ `{MATHTEXT_NAME}` + I(`{MATHTEXT_NAME}`**2) + b + g", data)
    assert bh.plot.curve(fit, MATHTEXT_NAME, ax=ax) is ax
    x, y = ax.lines[0].get_data()
    expected = fit.prediction({MATHTEXT_NAME: x, "b": data.dropna()["b"].mean(), "g": "q"})
    assert_allclose(y, expected.mean)
    assert_allclose(
        [get_band_y_values(ax, 1).max(), get_band_y_values(ax, 2).min()],
        [expected.conf_int.max(), expected.pred_int.min()],
    )


def test_curves_of_y_and_log_y_are_drawn_on_the_scale_of_y():
    fits = [bh.ols(f"{y} ~ b", make_data_frame()) for y in ("log(y)", "y")]
    ax = bh.plot.curve(fits)
    x, y = ax.lines[0].get_data()
    assert_allclose(y, bh.predict_level(fits[0], {"b": x}))
    assert_allclose(ax.collections[0].get_offsets()[:, 1], make_data_frame()["y"].dropna())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["log(y) ~ b", "y ~ b"]


def test_residual_density_plots_count_every_row():
    fit = bh.ols("y ~ b", make_data_frame(20_000))
    axes = bh.plot.residuals(fit)
    assert [axes[j].images[0].get_array().sum() for j in (0, 2, 3)] == [19_999] * 3
    assert axes[1].collections[0].get_offsets()[-1, 1] == np.nanmax(bh.influence(fit).studentized)
    assert axes[3].texts[0].get_text().strip() == str(
        np.nanargmax(bh.influence(fit).cooks_distance)
    )


def test_autocorrelation_plot_matches_the_sample_autocorrelations():
    fit = bh.ols("y ~ b", make_data_frame()[::-1], time="day")
    residuals = np.nan_to_num(fit.resid)
    actual = bh.plot.autocorrelation(fit, 3).containers[0].markerline.get_ydata()
    assert_allclose(
        actual, [residuals[lag:] @ residuals[:-lag] / (residuals @ residuals) for lag in (1, 2, 3)]
    )


def test_coefficient_plot_draws_the_confidence_intervals():
    fits = {
        MATHTEXT_NAME: bh.ols(f"y ~ b + `{MATHTEXT_NAME}`", make_data_frame()),
        "other": bh.ols("y ~ g + b", make_data_frame()),
    }
    ax = bh.plot.coefficients(fits)
    assert_allclose(
        np.array(ax.collections[1].get_segments())[..., 0], fits["other"].conf_int()[[2, 1]]
    )
    assert len(ax.get_legend().get_texts()) == 2


@pytest.mark.parametrize("options", [{}, {"absorb": "g"}])
def test_added_variable_slope_equals_the_coefficient(options):
    fit = bh.ols(f"y ~ b + `{MATHTEXT_NAME}`", make_data_frame(), **options)
    for ax, slope in zip(bh.plot.added_variable(fit), fit.params[-2:], strict=True):
        assert np.polyfit(*ax.collections[0].get_offsets().T, 1) == pytest.approx(
            [slope, 0], abs=1e-9
        )


def test_rolling_downsampling_preserves_the_maximum():
    data = make_data_frame(30_000).sample(frac=1, random_state=0)
    fits = bh.rolling("y ~ b", data, window=50, min_nobs=9, by="g", time="day")
    days, slopes = bh.plot.rolling(fits, series="q").lines[0].get_data()
    assert len(days) < 4000
    assert (np.diff(days) > np.timedelta64(0, "D")).all()
    assert np.nanmax(slopes) == np.nanmax(fits.params[data["g"] == "q", 1])


def test_forecast_plot_draws_the_history_mean_and_interval():
    fit = bh.cochrane_orcutt("y ~ trend()", make_data_frame())
    ax = bh.plot.forecast(fit, steps=6)
    expected = bh.forecast(fit, steps=6)
    assert_allclose(ax.lines[0].get_ydata(), make_data_frame()["y"][-60:])
    assert_allclose(ax.lines[1].get_ydata()[1:], expected.mean)
    assert get_band_y_values(ax, 0).max() == pytest.approx(expected.pred_int.max())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: bh.plot.curve(bh.ols(f"y ~ b + `{MATHTEXT_NAME}`", make_data_frame())),
            "variable is required",
        ),
        (
            lambda: bh.plot.curve(
                [bh.ols(f"{y} ~ b", make_data_frame()) for y in ("y", "sqrt(y)")]
            ),
            "logarithm",
        ),
        (
            lambda: bh.plot.residuals(bh.ols("y ~ b", make_data_frame()), ax=pyplot.gca()),
            "4 subplots",
        ),
        (lambda: bh.plot.rolling(bh.expanding("y ~ b", make_data_frame(), by="g")), "series="),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_plots_support_ar1_fama_macbeth_and_dates():
    data = make_data_frame()
    fit = bh.cochrane_orcutt("y ~ b + g", data)
    (ax,) = np.ravel(bh.plot.added_variable(fit, "g"))
    x, y = np.asarray(ax.collections[0].get_offsets()).T
    assert x @ y / (x @ x) == pytest.approx(fit.params[2])
    assert bh.plot.residuals(fit)[0].collections[0].get_offsets()[:, 0].mean() == pytest.approx(
        31, abs=2
    )
    periods = bh.fama_macbeth("y ~ b", data, by=np.arange(120) // 12).periods
    assert_allclose(bh.plot.rolling(periods).lines[0].get_ydata(), periods.params[:, 1])
    ax = bh.plot.curve(bh.ols("y ~ day + g", data), "day")
    assert ax.get_xlabel() == "day, at g = q"
    assert "Jan" in " ".join(tick.get_text() for tick in ax.get_xticklabels())
    indexed = bh.expanding("y ~ b", data.set_index("day"))
    assert bh.plot.rolling(indexed).get_xlabel() == "day"


@pytest.mark.parametrize("text", ["$0_to_$10", r"\$a^$ $", "_hidden", "two\nlines"])
@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_user_text_is_not_parsed_as_mathtext(text):
    data = make_data_frame().rename(columns={"y": text + "y", "b": text + "b"})
    data[text + "key"] = np.resize([text, "z"], 120)
    data[text + "time"] = np.arange(120)
    y = data[text + "y"]
    x = data[[text + "b"]]
    fit = bh.ols(y, x, time=data[text + "time"])
    ax = bh.plot.rolling(bh.ols_by(y, x, by=data[text + "key"]))
    rendered = [tick.get_text().replace(r"\$", "$").strip() for tick in ax.get_xticklabels()]
    assert rendered == [text.replace("\n", r"\n"), "z"]
    bh.plot.rolling(bh.rolling(y, x, window=30, time=data[text + "time"]))
    bh.plot.coefficients({text: fit, "other": fit})
    bh.plot.curve({text: fit})
    bh.plot.curve(bh.ols("y ~ b + g", make_data_frame().assign(g=data[text + "key"])))
    bh.plot.added_variable(fit)
    bh.plot.forecast(fit, x[:2])


@pytest.mark.parametrize(
    "keys",
    [
        pd.cut(np.arange(120), 3),
        np.arange(120) % 2 == 0,
        np.resize([b"$a^$", b"b"], 120),
        pd.period_range("2020", periods=4, freq="Q").repeat(30),
        pd.to_timedelta(np.arange(120) // 30, "h"),
    ],
)
def test_rolling_draws_each_key_type(keys):
    fits = bh.ols_by("y ~ b", make_data_frame().assign(key=keys), by="key")
    assert_allclose(bh.plot.rolling(fits).lines[0].get_ydata(), fits.params[:, 1])


def test_curve_holds_variables_at_weighted_means_and_modes():
    data = make_data_frame().dropna().assign(d=lambda table: np.arange(len(table)) % 5 == 0)
    weights = np.where(data["g"] == "p", 9.0, 1.0)
    fit = bh.ols(f"y ~ `{MATHTEXT_NAME}` + b + I(g == 'p') + I(d == 0)", data, weights=weights)
    x, y = bh.plot.curve(fit, MATHTEXT_NAME).lines[0].get_data()
    typical = {"b": np.average(data["b"], weights=weights), "g": "p", "d": False}
    assert_allclose(y, fit.predict({MATHTEXT_NAME: x} | typical))


def test_curve_that_is_not_estimable_raises():
    with pytest.warns(bh.AliasedWarning):
        fit = bh.ols("y ~ b + c", make_data_frame().assign(c=lambda table: 2 * table["b"]))
    with pytest.raises(bh.InputError, match="not estimable"):
        bh.plot.curve(fit, "b")


def test_coefficients_match_interactions_in_either_order():
    data = make_data_frame().rename(columns={MATHTEXT_NAME: "a"})
    ax = bh.plot.coefficients([bh.ols(f"y ~ {term}", data) for term in ("a:b", "b:a")])
    assert [len(line.get_xdata()) for line in ax.lines[:2]] == [1, 1]
    assert len(ax.get_yticks()) == 1
