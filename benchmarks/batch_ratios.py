"""Print a Markdown table of paired timings of window and group workloads.

    python benchmarks/batch_ratios.py [--scale FRACTION] [-k TEXT]

Each row times betahat and a reference, which is a peer or a simpler betahat call. The two calls
alternate, so that a change in the machine's load affects both.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import pytest
from tqdm import tqdm

import bench_batch
import bench_polars
import betahat as bh
from bench_batch import HALFLIFE, SERIES_LENGTH, WINDOW_SIZE, generate_grouped_data, get_slopes
from cases import Implementation, assert_outputs_agree
from measurement import time_call
from regression_data import add_keyword_columns, generate_normal_data
from report import describe_environment, format_markdown_table, format_number

MIN_ROUND_COUNT = 3
ROW_TIME_BUDGET_SECONDS = 3
REGRESSOR_COUNTS = (1, 3, 5, 10)
INDUSTRY_COUNT = 50
LONG_WINDOW_SIZE = 5000


@dataclass(frozen=True, kw_only=True)
class PairedCase:
    """One row of the table.

    Attributes:
        name: The workload.
        build_data: Returns the argument of both implementations.
        betahat: The implementation to measure.
        reference_name: The label of `reference`.
        reference: The implementation to which it is compared.
        is_peer: Whether `reference` is another library, whose output must agree with betahat's.
    """

    name: str
    build_data: Callable[[], object]
    betahat: Implementation
    reference_name: str
    reference: Implementation
    is_peer: bool


def make_implementation(estimator, get_output=get_slopes, **options):
    """Return an implementation that passes C-order arrays to `estimator`."""

    def prepare_call(data):
        return lambda: get_output(estimator(data.y, data.X, **data.keyword_columns, **options))

    return prepare_call


make_rolling_implementation = partial(make_implementation, bh.rolling, window=WINDOW_SIZE)


def generate_date_major_panel(series_count):
    """Return a panel with one regressor, whose rows are sorted by date and then by series."""
    data = generate_normal_data(series_count * SERIES_LENGTH, 1)
    return add_keyword_columns(data, by=np.tile(np.arange(series_count), SERIES_LENGTH))


def generate_industry_frame(group_count):
    """Return sorted groups of 2,000 rows, with three regressors and a categorical `industry`."""
    data = generate_grouped_data(group_count=group_count, group_size=2000, regressor_count=3)
    labels = pl.Series([f"industry {i}" for i in range(INDUSTRY_COUNT)], dtype=pl.Categorical)
    codes = np.random.default_rng(0).integers(INDUSTRY_COUNT, size=len(data.y))
    return data.to_polars().with_columns(industry=labels.gather(codes))


def prepare_grouped_formula(formula, frame):
    return lambda: get_slopes(bh.ols_by(formula, frame, by="by"))


def generate_screamer_cases(row_count):
    for regressor_count in REGRESSOR_COUNTS:
        yield PairedCase(
            name=f"rolling {row_count:,} x {regressor_count}",
            build_data=partial(generate_normal_data, row_count, regressor_count),
            betahat=make_rolling_implementation(),
            reference_name="screamer RollingMultiRegression",
            reference=bench_batch.prepare_rolling_screamer,
            is_peer=True,
        )
    yield PairedCase(
        name=f"rolling {row_count:,} x 1, only params",
        build_data=partial(generate_normal_data, row_count, 1),
        betahat=make_rolling_implementation(lambda fits: fits.params[:, 1], outputs=["params"]),
        reference_name="screamer RollingBeta",
        reference=bench_batch.prepare_screamer_beta,
        is_peer=True,
    )
    for regressor_count in REGRESSOR_COUNTS:
        yield PairedCase(
            name=f"expanding {row_count:,} x {regressor_count}, halflife {HALFLIFE}",
            build_data=partial(generate_normal_data, row_count, regressor_count),
            betahat=make_implementation(bh.expanding, halflife=HALFLIFE),
            reference_name="screamer EwMultiRegression",
            reference=bench_batch.prepare_exponential_screamer,
            is_peer=True,
        )


def generate_option_cases(row_count):
    """Yield the cases that compare an option with the default call of `rolling`."""
    build_data = partial(generate_normal_data, row_count, 3)
    shape = f"{row_count:,} x 3"
    implementations = {
        f"expanding {shape}": make_implementation(bh.expanding),
        f"rolling {shape}, window {LONG_WINDOW_SIZE:,}": make_rolling_implementation(
            window=LONG_WINDOW_SIZE
        ),
        f"rolling {shape}, params and resid": make_rolling_implementation(
            lambda fits: (fits.params, fits.resid), outputs=["params", "resid"]
        ),
        f"rolling {shape}, HC1": make_rolling_implementation(cov="HC1"),
        f"rolling {shape}, Newey-West with 5 lags": make_rolling_implementation(
            cov=bh.NeweyWest(5)
        ),
    }
    for name, implementation in implementations.items():
        yield PairedCase(
            name=name,
            build_data=build_data,
            betahat=implementation,
            reference_name=f"betahat, window {WINDOW_SIZE} with default options",
            reference=make_rolling_implementation(),
            is_peer=False,
        )


def generate_group_cases(scale):
    def scale_count(count):
        return max(2, round(count * scale))

    yield PairedCase(
        name=f"rolling {scale_count(2500):,} series of {SERIES_LENGTH:,} x 1, sorted by date",
        build_data=partial(generate_date_major_panel, scale_count(2500)),
        betahat=make_rolling_implementation(),
        reference_name="Polars rolling_cov over the key",
        reference=bench_batch.prepare_polars_covariance,
        is_peer=True,
    )
    yield PairedCase(
        name=f"{scale_count(30_000):,} groups of 100 x 1, shuffled",
        build_data=partial(
            generate_grouped_data,
            group_count=scale_count(30_000),
            group_size=100,
            regressor_count=1,
            is_shuffled=True,
        ),
        betahat=make_implementation(bh.ols_by),
        reference_name="DuckDB regr_slope",
        reference=bench_batch.prepare_grouped_duckdb,
        is_peer=True,
    )
    formula = "y ~ x1 + x2 + x3 + industry"
    yield PairedCase(
        name=f"{scale_count(500):,} groups of 2,000 x 3 and {INDUSTRY_COUNT} dummies, no intercept",
        build_data=partial(generate_industry_frame, scale_count(500)),
        betahat=partial(prepare_grouped_formula, f"{formula} - 1"),
        reference_name="betahat, with an intercept",
        reference=partial(prepare_grouped_formula, formula),
        is_peer=False,
    )
    for order in ("sorted", "shuffled"):
        yield PairedCase(
            name=f"Polars resid, {scale_count(100_000):,} groups of 30 x 3, {order}",
            build_data=partial(
                generate_grouped_data,
                group_count=scale_count(100_000),
                group_size=30,
                regressor_count=3,
                is_shuffled=order == "shuffled",
            ),
            betahat=bench_polars.prepare_betahat,
            reference_name="polars-ds under .over()",
            reference=bench_polars.prepare_polars_ds,
            is_peer=True,
        )


def generate_cases(scale):
    """Yield every PairedCase, with its rows, series or groups multiplied by `scale`."""
    row_count = max(2 * LONG_WINDOW_SIZE, round(1_000_000 * scale))
    yield from generate_screamer_cases(row_count)
    yield from generate_option_cases(row_count)
    yield from generate_group_cases(scale)


def measure_case(case, time_budget_seconds):
    """Return the minimum seconds of the betahat call and of the reference call.

    Raises:
        AssertionError: The output of a peer differs from betahat's.
    """
    data = case.build_data()
    calls = [case.betahat(data), case.reference(data)]
    if case.is_peer:
        assert_outputs_agree(calls[1](), calls[0](), rtol=1e-6)
    deadline = time.perf_counter() + time_budget_seconds
    rounds = []
    while len(rounds) < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        # The second call of each pair does not compete with the other library's spinning threads.
        rounds.append([time_call(call, round_count=2) for call in calls])
    return np.min(rounds, axis=0)


def format_row(case, betahat_seconds, reference_seconds):
    if case.is_peer:
        ratio_text = f"speedup {format_number(reference_seconds / betahat_seconds, 3)}"
    else:
        ratio_text = f"time ratio {format_number(betahat_seconds / reference_seconds, 3)}"
    return (
        case.name,
        format_number(1e3 * betahat_seconds, 3),
        case.reference_name,
        format_number(1e3 * reference_seconds, 3),
        ratio_text,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the data sizes and the time for each row"
    )
    parser.add_argument("-k", default="", metavar="TEXT", help="selects the rows that contain TEXT")
    arguments = parser.parse_args()
    if not 0 < arguments.scale < np.inf:
        parser.error(f"--scale must be positive and finite, not {arguments.scale}")
    cases = [case for case in generate_cases(arguments.scale) if arguments.k in case.name]
    if not cases:
        parser.error(f"no workload name contains {arguments.k!r}")
    rows = [("Workload", "betahat (ms)", "Reference", "Reference (ms)", "Ratio")]
    for case in tqdm(cases, leave=False, disable=None):
        try:
            seconds = measure_case(case, ROW_TIME_BUDGET_SECONDS * arguments.scale)
        except pytest.skip.Exception:
            rows.append((case.name, "", case.reference_name, "not installed", ""))
        else:
            rows.append(format_row(case, *seconds))
    print(describe_environment(peer_environment=None), format_markdown_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
