"""The `betahat` namespace of Polars expressions, compared with NumPy's lstsq on each group."""

import datetime
import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal, assert_series_equal

import betahat as bh
import betahat.polars
from betahat.engine.runtime.threads import get_thread_count

ROW_COUNT = 240
INDUSTRY_DTYPE = pl.Enum(["tech", "bank", "NA", "unused"])
ENGINES = ["in-memory", "streaming"]
Y = pl.col("y").betahat


@pytest.fixture
def frame():
    """Six shuffled groups of 40 rows, with nulls in `y`, `x` and `sector`."""
    rng = np.random.default_rng(0)
    columns = {
        "y": rng.normal(size=ROW_COUNT),
        "x": rng.normal(size=ROW_COUNT),
        "z": rng.normal(size=ROW_COUNT),
        "cap": rng.uniform(1, 5, ROW_COUNT),
        "date": rng.permutation(np.arange(ROW_COUNT) % 6),
        "time": rng.permutation(ROW_COUNT),
        "sector": rng.choice(["a", "b", "c"], ROW_COUNT),
        "industry": pl.Series(rng.choice(["tech", "bank", "NA"], ROW_COUNT)).cast(INDUSTRY_DTYPE),
    }
    null_rows = {"y": 3, "x": 5, "sector": 7}
    return pl.DataFrame(columns).with_columns(
        pl.when(pl.row_index() != row).then(name).alias(name) for name, row in null_rows.items()
    )


def make_dummies(name, levels):
    return [(pl.col(name) == level).cast(pl.Float64) for level in levels]


def fit_reference(frame, regressors, *, by="date", weights=None, intercept=True):
    """Return each row's residual and its group's coefficients, by lstsq."""
    X = np.column_stack([frame.select(regressor).to_numpy() for regressor in regressors])
    if intercept:
        X = np.column_stack([np.ones(len(frame)), X])
    y = frame["y"].to_numpy()
    root_weights = np.sqrt(frame[weights].to_numpy()) if weights else np.ones(len(frame))
    keys = frame[by].to_numpy() if by else np.zeros(len(frame))
    is_valid = ~np.isnan(X).any(axis=1) & ~np.isnan(y)
    params = np.full(X.shape, np.nan)
    for key in np.unique(keys):
        rows = (keys == key) & is_valid
        scale = root_weights[rows]
        params[keys == key] = np.linalg.lstsq(X[rows] * scale[:, None], y[rows] * scale)[0]
    return y - (X * params).sum(axis=1), params


def evaluate_expression(frame, expression):
    """Return the expression's Series, after checking that its dtype is the declared one."""
    query = frame.lazy().select(expression)
    result = query.collect()
    assert result.schema == query.collect_schema()
    return result.to_series()


def assert_values_match(actual, expected):
    """Assert that the Series `actual` equals `expected`, with null and never NaN for its NaN."""
    columns = actual.struct.unnest() if actual.dtype == pl.Struct else actual.to_frame()
    assert columns.null_count().sum_horizontal().item() == np.isnan(expected).sum()
    assert_allclose(columns.to_numpy().reshape(np.shape(expected)), expected, atol=1e-11)


@pytest.mark.parametrize("by", ["date", None])
@pytest.mark.parametrize("weights", ["cap", None])
@pytest.mark.parametrize("intercept", [True, False])
def test_resid_and_fittedvalues_match_lstsq(frame, by, weights, intercept):
    options = {"by": by, "weights": weights, "intercept": intercept}
    expected, _ = fit_reference(frame, ["x", *make_dummies("sector", "abc")], **options)
    assert_values_match(evaluate_expression(frame, Y.resid("x", "sector", **options)), expected)
    actual = evaluate_expression(frame, Y.fittedvalues("x", "sector", **options))
    assert_values_match(actual, frame["y"].to_numpy() - expected)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["c", "unused", "a", "b"])])
def test_categorical_regressor_equals_dummies_and_absorbed_effects(frame, dtype):
    expected, _ = fit_reference(frame, ["x", *make_dummies("sector", "bc")])
    sector = pl.col("sector").cast(dtype)
    for expression in [
        Y.resid("x", sector, by="date"),
        Y.resid("x", sector).over("date"),
        Y.resid("x", absorb=sector, by="date"),
    ]:
        assert_values_match(evaluate_expression(frame, expression), expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_later_filter_and_slice_do_not_change_the_fit(frame, engine):
    expected, params = fit_reference(frame, ["x"])
    chunked = pl.concat(frame.iter_slices(50), rechunk=False)
    query = chunked.lazy().with_columns(
        resid=Y.resid("x", by="date"),
        over=Y.resid("x").over("date"),
        params=Y.params("x", by="date"),
    )
    is_selected = frame["z"].to_numpy() > 0
    for suffix, rows in [(query.filter(pl.col("z") > 0), is_selected), (query.head(9), slice(9))]:
        actual = suffix.collect(engine=engine)
        assert_values_match(actual["resid"], expected[rows])
        assert_values_match(actual["over"], expected[rows])
        assert_values_match(actual["params"], params[rows])


@pytest.mark.parametrize("engine", ENGINES)
def test_group_by_gives_lists_of_residuals_and_one_struct(frame, engine):
    frame = frame.sort("date")
    resid, params = fit_reference(frame, ["x", "z"])
    query = frame.lazy().group_by("date").agg(e=Y.resid("x", "z"), b=Y.params(pl.col("x", "z")))
    actual = query.sort("date").collect(engine=engine)
    assert actual.schema == query.collect_schema()
    assert_values_match(actual["e"].explode(), resid)
    assert_values_match(actual["b"], params[::40])


def test_group_key_that_matches_a_selector_has_a_null_field(frame):
    frame = frame.select("y", "date", "x").sort("date")
    _, params = fit_reference(frame, ["x"])
    actual = frame.group_by("date").agg(Y.params(pl.all())).sort("date")["y"]
    assert actual.struct.fields == ["Intercept", "date", "x"]
    assert_values_match(actual, np.insert(params[::40], 1, np.nan, axis=1))
    with pytest.raises(bh.InputError, match="Exclude the group keys"):
        frame.group_by("date").agg(Y.params(pl.all(), pl.col("date") * pl.col("x") ** 2))


def test_params_without_by_is_an_aggregation(frame):
    _, expected = fit_reference(frame, ["x"], by=None)
    assert_values_match(evaluate_expression(frame, Y.params("x")), expected[:1])
    assert_values_match(frame.with_columns(b=Y.params("x"))["b"], expected)
    assert_values_match(evaluate_expression(frame, Y.params()), [frame["y"].mean()])


def test_enum_has_a_field_for_each_level_but_the_reference(frame):
    _, expected = fit_reference(frame, [*make_dummies("industry", ["bank", "NA"]), "x"])
    expected = np.insert(expected, 3, np.nan, axis=1)
    for expression in [
        Y.params("industry", "x", by="date"),
        Y.params("industry", "x").over("date"),
    ]:
        actual = evaluate_expression(frame, expression)
        dummy_names = ["industry[T.bank]", "industry[T.NA]", "industry[T.unused]"]
        assert actual.struct.fields == ["Intercept", *dummy_names, "x"]
        assert_values_match(actual, expected)


def test_enum_without_intercept_has_a_field_for_each_level(frame):
    regressors = ["x", *make_dummies("industry", ["tech", "bank", "NA"])]
    _, expected = fit_reference(frame, regressors, intercept=False)
    actual = evaluate_expression(frame, Y.params("x", "industry", by="date", intercept=False))
    assert actual.struct.fields[:2] == ["x", "industry[tech]"]
    assert_values_match(actual, np.insert(expected, 4, np.nan, axis=1))


@pytest.mark.filterwarnings("ignore::betahat.AliasedWarning")
@pytest.mark.parametrize("method", ["resid", "params"])
@pytest.mark.parametrize(
    "options",
    [{}, {"intercept": False}, {"absorb": pl.col("z") > 0}, {"weights": pl.col("z").clip(0)}],
    ids=["default", "no intercept", "absorb", "zero weights"],
)
def test_over_equals_by_in_groups_with_absent_levels(frame, method, options):
    date = pl.col("date")
    industry = pl.col("industry")
    frame = frame.with_columns(
        pl.when(date != 4).then("y"),
        pl.when(date == 0)
        .then(pl.lit("tech"))  # only the reference
        .when((date == 1) | ((date == 2) & (industry == "tech")))
        .then(pl.lit("bank"))  # one other level; no reference
        .when(date != 3)
        .then(industry.cast(pl.String))
        .cast(pl.Enum(["tech", "bank", "NA"]))
        .alias("industry"),
    ).with_columns(pl.when(pl.row_index() % 11 > 0).then(industry))
    build_expression = getattr(Y, method)
    expected = evaluate_expression(frame, build_expression("x", "industry", by="date", **options))
    actual = evaluate_expression(frame, build_expression("x", "industry", **options).over("date"))
    assert_series_equal(actual, expected)
    assert actual.filter(frame["date"].is_in([3, 4])).is_null().all()
    assert actual.filter(frame["date"] == 1).is_not_null().any()


def test_single_level_text_regressor_only_drops_its_null_rows(frame):
    frame = frame.with_columns(pl.col("sector").str.replace(".", "a"))
    expected, _ = fit_reference(frame, ["x", *make_dummies("sector", "a")])
    assert_values_match(evaluate_expression(frame, Y.resid("x", "sector", by="date")), expected)


def test_small_group_null_key_and_nan_give_null():
    frame = pl.DataFrame(
        {
            "y": [1.0, 3, 2, np.nan, 1, 2, 5],
            "x": [1, 2, 3, 4, 1, 2, 3],
            "key": ["a", "a", "a", "a", "b", "b", None],
        }
    )
    actual = frame.select(e=Y.resid("x", by="key"), b=Y.params("x", by="key"))
    assert actual["e"].is_null().to_list() == [False] * 3 + [True] * 4
    assert actual["b"].is_null().to_list() == [False] * 4 + [True] * 3
    assert frame.select(Y.resid(pl.lit(None)))["y"].is_null().all()
    assert frame.select(Y.params("x", by=pl.lit(None, pl.Int64)))["y"].is_null().all()


def test_empty_input_gives_the_declared_dtype(frame):
    for expression, expected_length in [
        (Y.resid("x", "sector", by="date"), 0),
        (Y.params("x", "industry"), 1),
        (Y.rolling("x", window=5), 0),
    ]:
        actual = evaluate_expression(frame.clear(), expression)
        assert len(actual) == actual.null_count() == expected_length


@pytest.mark.filterwarnings("ignore::betahat.ShortWindowWarning")
def test_rolling_matches_lstsq_in_input_order(frame):
    expected = np.full((ROW_COUNT, 2), np.nan)
    for _, group in frame.with_row_index().sort("time").group_by("date"):
        for stop in range(10, len(group) + 1):
            window = group[stop - 10 : stop]
            if len(window.drop_nulls(["x", "y"])) == 10:
                expected[window["index"][-1]] = fit_reference(window, ["x"])[1][0]
    for expression in [
        Y.rolling("x", window=10, by="date", time="time"),
        Y.rolling("x", window=10, time="time").over("date"),
        Y.rolling("x", window=10).over("date", order_by="time"),
    ]:
        actual = evaluate_expression(frame, expression)
        assert_values_match(actual, expected)
        assert actual.null_count() == np.isnan(expected[:, 0]).sum()


def test_rolling_outputs_with_duration_and_selected_rows_match_the_estimator(frame):
    frame = frame.with_columns(pl.col("time").cast(pl.Date), selected=pl.col("z") > 0)
    options = {"window": datetime.timedelta(30), "min_nobs": 9, "time": "time", "cov": "HC1"}
    fits = bh.rolling("y ~ x", frame, at="selected", **options)
    expected = np.full((ROW_COUNT, 4), np.nan)
    expected[fits.rows] = np.column_stack([fits.bse, fits.resid, fits.predicted])
    expression = Y.rolling(
        "x", at=pl.col("z") > 0, outputs=["bse", "resid", "predicted"], **options
    )
    actual = evaluate_expression(frame, expression)
    assert actual.struct.fields == ["Intercept_se", "x_se", "resid", "predicted"]
    assert_values_match(actual, expected)


@pytest.mark.parametrize(
    ("cov", "expected_cov"),
    [
        (bh.Cluster("sector"), bh.Cluster("sector")),
        (bh.Cluster(pl.col("time") % 7), bh.Cluster("weekday")),
        (bh.NeweyWest(2), bh.NeweyWest(2)),
    ],
)
def test_cov_and_time_reach_the_estimator(frame, cov, expected_cov):
    frame = frame.with_columns(weekday=pl.col("time") % 7)
    fit = bh.ols("y ~ x", frame, cov=expected_cov, time="time")
    expression = Y.params("x", cov=cov, time="time", outputs=["params", "bse", "pvalues", "nobs"])
    actual = evaluate_expression(frame, expression)
    assert actual.dtype.to_schema()["nobs"] == pl.Int64
    assert_values_match(actual, [*fit.params, *fit.bse, *fit.pvalues, fit.nobs])


def test_selectors_skip_the_responses_and_group_keys(frame):
    frame = frame.select("y", "x", "z", "date")
    _, expected = fit_reference(frame, ["x", "z"])
    for regressors in [cs.numeric(), pl.all(), "^[xz]$", ["x", "z"], pl.col("x", "z") * 1]:
        actual = evaluate_expression(frame, Y.params(regressors, by="date"))
        assert actual.struct.fields == ["Intercept", "x", "z"]
        assert_values_match(actual, expected)
    for method in ["resid", "params"]:
        actual = frame.select(getattr(pl.col("y", "z").betahat, method)(pl.all(), by="date"))
        expected = frame.select(getattr(pl.col(n).betahat, method)("x", by="date") for n in "yz")
        assert_frame_equal(actual, expected)


def test_duplicate_names_get_underscores(frame):
    regressors = ["x", pl.col("x") ** 2, pl.col("y").shift(), "cap"]
    _, expected = fit_reference(frame, regressors, weights="cap")
    actual = evaluate_expression(frame, Y.params(*regressors, by="date", weights="cap"))
    assert actual.struct.fields == ["Intercept", "x", "x_", "y", "cap"]
    assert_values_match(actual, expected)


@pytest.mark.parametrize("name", ["a b", "a:b", "a`b", "a'\"b", "a\\b", ".", "1", "class", "größe"])
def test_names_need_not_be_identifiers(frame, name):
    expected = frame.select(Y.resid("x", "sector", "industry", by="date")).to_series()
    for column in ["y", "x", "sector", "industry", "date"]:
        names = {key: name if key == column else key for key in frame.columns}
        regressors = [names["x"], names["sector"], names["industry"]]
        expression = pl.col(names["y"]).betahat.resid(regressors, by=names["date"])
        actual = frame.rename(names).select(expression).to_series()
        assert_series_equal(actual, expected, check_names=False)


def test_keywords_take_expressions_series_scalars_and_lists(frame):
    frame = frame.with_columns(key=pl.col("date") % 2 * 2 + (pl.col("date") > 2))
    expected, _ = fit_reference(frame, ["x", "z"], by="key")
    by = [pl.col("date") % 2, pl.col("date") > 2]
    expression = Y.resid(frame["x"], frame["z"].to_numpy(), by=by, weights=pl.lit(2))
    assert_values_match(evaluate_expression(frame, expression), expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (Y.params("sector"), "each level of 'sector'.*Cast it to pl.Enum"),
        (Y.rolling(cs.string(), window=9).over("date"), "each level of 'sector'"),
        (Y.resid(cs.starts_with("absent")), "regressor=.* matches no columns"),
        (Y.resid("x", "y"), "'y' is also a regressor"),
        (Y.resid(pl.col("x") / 0), "'x' is infinite"),
        (Y.resid(pl.col("x").head(5)), "differ in length: 5 and 240"),
        (Y.resid(pl.col("date").cast(pl.String)), "'date' holds text.*pl.Enum"),
        (Y.resid("x", weights="z"), "[Ww]eight.*negative|negative.*weight"),
        (Y.resid("x", weights=pl.col("cap", "z")), "weights must be one column"),
        (Y.resid("z", "sector", missing="raise"), "'sector' is missing"),
        (Y.resid(intercept=False), "no terms"),
        (Y.params(absorb="sector"), "no coefficients"),
        (Y.rolling("x", window=1), "window=1 is smaller"),
        (pl.col("sector").betahat.resid("x"), "'sector' must be numeric"),
    ],
)
def test_invalid_input_raises_input_error_with_its_cause(frame, expression, message, engine):
    with pytest.raises(bh.InputError, match=message):
        frame.lazy().select(expression).collect(engine=engine)


def test_invalid_arguments_raise_when_the_expression_is_built():
    with pytest.raises(bh.InputTypeError, match="no keyword 'weight'"):
        Y.resid("x", weight="cap")
    with pytest.raises(bh.InputTypeError, match="requires window"):
        Y.rolling("x")
    with pytest.raises(bh.InputTypeError, match="regressor must be a column name"):
        Y.resid(3)
    with pytest.raises(bh.InputError, match="outputs must be one of"):
        Y.params("x", outputs=["predicted"])
    with pytest.raises(bh.InputError, match="cov must be"):
        Y.params("x", cov="robust")


@pytest.mark.parametrize("engine", ENGINES)
def test_each_expression_warns_at_the_line_that_built_it(frame, engine):
    with warnings.catch_warnings(record=True, action="default") as records:
        for _ in range(2):
            line_number = sys._getframe().f_lineno + 1
            expression = Y.resid("x", pl.col("x") * 2)
            frame.lazy().select(expression.over("date")).collect(engine=engine)
    actual = [(record.category, record.filename, record.lineno) for record in records]
    assert actual == [(bh.AliasedWarning, __file__, line_number)] * 2


def test_thread_count_is_captured_when_the_expression_is_built(frame, monkeypatch):
    with bh.threads(7):
        expression = Y.resid("x").over("date")
    thread_counts = set()

    def record_thread_count(*args, **kwargs):
        thread_counts.add(get_thread_count())
        return bh.ols_by(*args, **kwargs)

    monkeypatch.setattr(betahat.polars.regression, "ols_by", record_thread_count)
    frame.select(expression)
    assert thread_counts == {7}


def test_expression_can_be_pickled(frame):
    pytest.importorskip("cloudpickle")
    expression = Y.params("x", "industry", by="date", cov=bh.Cluster("sector"))
    assert_frame_equal(
        frame.select(pickle.loads(pickle.dumps(expression))), frame.select(expression)
    )


CONCURRENT_SCRIPT = """
import sys
import numpy as np
import betahat as bh
assert "polars" not in sys.modules
bh.polars
import polars as pl

rng = np.random.default_rng(0)
frame = pl.DataFrame(rng.normal(size=(20_000, 8))).with_columns(
    key=pl.format("k{}", pl.row_index() % 4), sector=pl.format("s{}", pl.row_index() % 37)
)
responses = pl.exclude("key", "sector", "column_0").betahat
queries = [
    frame.lazy().select(responses.resid("column_0", "sector", by="key")),
    frame.lazy().select(responses.resid("column_0", "sector").over("key")),
    frame.lazy().select(responses.rolling("column_0", window=9, by="key")),
    frame.lazy().group_by("key").agg(responses.params("column_0", cov=bh.Cluster("sector"))),
]
for engine in ["streaming", "in-memory"]:
    pl.collect_all(queries, engine=engine)
"""


@pytest.mark.parametrize("polars_thread_count", ["1", "4"])
def test_concurrent_expressions_in_a_new_process_do_not_deadlock(polars_thread_count):
    environment = {"POLARS_MAX_THREADS": polars_thread_count, "BETAHAT_NUM_THREADS": "3"}
    command = [sys.executable, "-W", "error", "-c", CONCURRENT_SCRIPT]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=60)


def test_rolling_accepts_a_period_as_at():
    x, y = np.random.default_rng(0).standard_normal((2, 90))
    frame = pl.DataFrame({"x": x, "y": y, "date": np.arange(90).astype("M8[D]")})
    expression = pl.col("y").betahat.rolling("x", window=20, time="date", at="M")
    actual = frame.select(expression.struct.field("x")).to_series().to_numpy()
    assert np.flatnonzero(np.isfinite(actual)).tolist() == [30, 58, 89]
    assert_allclose(actual[58], np.polyfit(x[39:59], y[39:59], 1)[0])
