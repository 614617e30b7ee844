"""Time the public functions on each data frame format, at sizes that the code is not tuned for.

    python benchmarks/profile_api.py [ROW_COUNT ...] [-k TEXT] [--memory]

Prints milliseconds, or peak megabytes with --memory, in a row for each workload and a column for
each format. A value far above the rest of its row, or above similar rows, indicates a slow path.
The data have 7 regressors, missing values, string keys and unbalanced groups.
"""

import argparse
import gc
import timeit
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import betahat as bh
from memory import measure_peak_memory

LINEAR_FORMULA = "y ~ a + b + c + d + e + f + count"
NONLINEAR_FORMULA = "log(y) ~ a + I(a**2) + b + category"
DYNAMIC_FORMULA = "y ~ lag(y) + trend() + season(4)"
# Functions whose only required argument is a fit.
FIT_FUNCTION_NAMES = """standardized partial_correlation durbin_watson breusch_godfrey breusch_pagan
    white reset jarque_bera vif condition_number influence diagnose table""".split()


def generate_inputs(row_count):
    """Return one data set in each input format, by format name."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.standard_normal(row_count) for name in "abcdef"})
    frame["count"] = rng.poisson(9, row_count)
    frame["t"] = np.arange(row_count)
    frame["y"] = 50 + frame["a"] + frame["b"] + rng.standard_normal(row_count)
    frame.loc[rng.random(row_count) < 0.003, "c"] = np.nan
    firm_count = 3 + row_count // 300
    firm_names = np.array([f"firm {j}" for j in range(firm_count)], object)
    frame["firm"] = firm_names[(firm_count * rng.random(row_count) ** 2).astype(int)]
    frame["category"] = np.array(["low", "middle", "high"], object)[rng.integers(0, 3, row_count)]
    rows_per_day = 30 + row_count // 5000
    frame["day"] = np.datetime64("1990-01-01") + np.arange(row_count) // rows_per_day
    frame["w"] = rng.uniform(1, 2, row_count)
    contiguous_table = pa.Table.from_pandas(frame)
    chunked_table = pa.Table.from_batches(contiguous_table.to_batches(row_count // 37 + 1))
    return {
        "dict": {name: frame[name].to_numpy() for name in frame},
        "pandas": frame,
        "nullable": frame.convert_dtypes(convert_integer=False).astype({"count": "Int32"}),
        "polars": pl.from_arrow(contiguous_table),
        "chunked": pl.from_arrow(chunked_table, rechunk=False),
        "pyarrow": chunked_table,
    }


def generate_fit_workloads(data):
    """Yield each estimator workload's name, and a setup function that returns its call."""

    def make_setup(estimator, formula=LINEAR_FORMULA, **options):
        return lambda: partial(estimator, formula, data, **options)

    def fit_accumulator(formula, data):
        return bh.Accumulator(formula).update(data).fit()

    yield "ols", make_setup(bh.ols)
    yield "ols, weights", make_setup(bh.ols, weights="w")
    yield "ols, categorical", make_setup(bh.ols, NONLINEAR_FORMULA)
    yield "ols, interactions", make_setup(bh.ols, "y ~ a*category + b:c")
    yield "ols, poly and bs", make_setup(bh.ols, "y ~ poly(a, 3) + bs(b, df=5)")
    yield "ols, lags", make_setup(bh.ols, DYNAMIC_FORMULA, time="t")
    yield "ols, panel lags", make_setup(bh.ols, "y ~ lag(a, by=firm)", time="t")
    yield "ols, absorb", make_setup(bh.ols, absorb="firm")
    for cov in ("HC3", bh.NeweyWest(), bh.Cluster("firm"), bh.Cluster("firm", "day")):
        yield f"ols, {cov}", make_setup(bh.ols, cov=cov)
    yield "ols_by", make_setup(bh.ols_by, by="firm")
    yield "ols_by, HC1", make_setup(bh.ols_by, by="day", cov="HC1")
    yield "ols_many", make_setup(bh.ols_many, "y + d + e ~ a + b + c")
    yield "fama_macbeth", make_setup(bh.fama_macbeth, by="day")
    yield "rolling", make_setup(bh.rolling, "y ~ a + c", window=61, min_nobs=20)
    yield "expanding, panel", make_setup(bh.expanding, "y ~ a + c", by="firm", time="t")
    yield "cochrane_orcutt", make_setup(bh.cochrane_orcutt)
    yield "prais_winsten", make_setup(bh.prais_winsten, time="t")
    yield "Accumulator", make_setup(fit_accumulator)


def generate_postestimation_workloads(data):
    """Yield each postestimation workload's name, and a setup function that returns its call.

    The setup function fits the model, so the fit is not measured.
    """

    def make_setup(function, formula=LINEAR_FORMULA, estimator=bh.ols, **options):
        return lambda: partial(function, estimator(formula, data, **options))

    def make_nested_models_setup(function):
        return lambda: partial(function, bh.ols("y ~ a + c", data), bh.ols(LINEAR_FORMULA, data))

    make_grouped_setup = partial(make_setup, estimator=bh.ols_by, by="firm")
    make_rolling_setup = partial(
        make_setup, formula="y ~ a + c", estimator=bh.rolling, window=61, min_nobs=20
    )
    make_nonlinear_setup = partial(make_setup, formula=NONLINEAR_FORMULA)

    # A fit caches `resid`, so each call evaluates it on a new copy.
    yield "resid", make_setup(lambda fit: fit.with_cov("classical").resid)
    yield "summary", make_setup(bh.Fit.summary)
    yield "tidy", make_setup(bh.Fit.tidy)
    yield "test", make_setup(lambda fit: fit.test("a = b, c = 0"))
    yield "predict", make_setup(lambda fit: fit.predict(data))
    yield "prediction", make_setup(lambda fit: fit.prediction(data))
    yield "groups: to_frame", make_grouped_setup(bh.Fits.to_frame)
    yield "groups: predict", make_grouped_setup(lambda fits: fits.predict(data))
    yield "groups: lookup by key", make_grouped_setup(lambda fits: fits["firm 1"])
    yield "windows: to_frame", make_rolling_setup(bh.Fits.to_frame)
    yield "windows: pvalues", make_rolling_setup(lambda fits: fits.pvalues)
    yield "windows: conf_int", make_rolling_setup(bh.Fits.conf_int)
    for name in FIT_FUNCTION_NAMES:
        yield name, make_setup(getattr(bh, name))
    yield "anova", make_setup(partial(bh.anova, by_term=True))
    yield "compare", make_nested_models_setup(bh.compare)
    yield "omitted_variable_bias", make_nested_models_setup(bh.omitted_variable_bias)
    yield "correlation", lambda: partial(bh.correlation, data, ["y", "a", "b", "c"], ["d"])
    for function in (bh.marginal_effect, bh.elasticity, bh.turning_point):
        yield function.__name__, make_nonlinear_setup(partial(function, variable="a"))
    yield "percent_effect", make_nonlinear_setup(lambda fit: bh.percent_effect(fit, "b"))
    yield "predict_level", make_nonlinear_setup(lambda fit: bh.predict_level(fit, data))
    yield "level_rsquared", make_nonlinear_setup(bh.level_rsquared)
    yield "multipliers", make_setup(lambda fit: bh.multipliers(fit, "a", 9), "y ~ a + lag(y)")
    yield "forecast", make_setup(partial(bh.forecast, steps=9), DYNAMIC_FORMULA)
    yield "durbin_h", make_setup(bh.durbin_h, "y ~ a + lag(y)")


def build_workloads(data):
    """Return the setup function of each workload on `data`, by workload name."""
    return dict(generate_fit_workloads(data)) | dict(generate_postestimation_workloads(data))


def measure_milliseconds(call):
    """Return the minimum time of `call`, which is repeated less often the longer it takes."""
    first_seconds = timeit.timeit(call, number=1)
    if first_seconds < 0.01:
        repeat_count = 5
    elif first_seconds < 0.3:
        repeat_count = 1
    else:
        repeat_count = 0
    return 1e3 * min([first_seconds, *timeit.repeat(call, number=1, repeat=repeat_count)])


def measure_megabytes(call):
    return measure_peak_memory(call)[1] / 1e6


def measure_workload(measure_call, prepare_call):
    """Return `measure_call(prepare_call())` as text, or "-" if it raises InputError."""
    try:
        value = measure_call(prepare_call())
    except bh.InputError:  # for example, Durbin's h can be undefined
        return "-"
    finally:
        gc.collect()  # timeit disables garbage collection
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("row_counts", nargs="*", type=float, default=[100, 1e4, 1e7])
    parser.add_argument(
        "-k", dest="name_filter", default="", help="run only workloads whose name contains this"
    )
    parser.add_argument("--memory", action="store_true", help="print peak megabytes, not times")
    arguments = parser.parse_args()
    measure_call = measure_megabytes if arguments.memory else measure_milliseconds
    warnings.simplefilter("ignore")
    for row_count in map(int, arguments.row_counts):
        inputs = generate_inputs(row_count)
        workloads_by_format = [build_workloads(data) for data in inputs.values()]
        title = f"{row_count:,} rows"
        print(f"\n{title:32}", *(f"{format_name:>9}" for format_name in inputs))
        for name in workloads_by_format[0]:
            if arguments.name_filter in name:
                cells = [
                    measure_workload(measure_call, workloads[name])
                    for workloads in workloads_by_format
                ]
                print(f"{name:32}", *(f"{cell:>9}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
