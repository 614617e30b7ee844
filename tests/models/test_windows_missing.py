"""The warning about windows that missing values leave unfitted."""

import numpy as np
import pytest

import betahat as bh
from samples import make_regression_data


def test_sparse_missing_values_warn_with_counts_cause_and_remedy():
    y, X = make_regression_data(5000, 1)
    y[300::500] = np.nan
    with pytest.warns(bh.ShortWindowWarning) as recorded_warnings:
        fits = bh.rolling(y, X, window=252)
    unfitted_count = np.count_nonzero(fits.status[251:] == bh.Status.TOO_FEW_ROWS)
    [warning] = recorded_warnings
    assert warning.filename == __file__
    assert str(warning.message).startswith(f"{unfitted_count:,} of the 4,749 full-length windows")
    assert "missing values leave fewer than min_nobs=252" in str(warning.message)
    assert "Pass a smaller min_nobs" in str(warning.message)


def test_warning_threshold_is_over_five_percent():
    y, X = make_regression_data(209, 1)
    y[100] = np.nan
    bh.rolling(y, X, window=10)  # 10 of 200
    with pytest.warns(bh.ShortWindowWarning, match="10 of the 199"):
        bh.rolling(y[1:], X[1:], window=10)


@pytest.mark.parametrize(("min_nobs", "remedy"), [(8, "smaller min_nobs,"), (2, "larger window")])
def test_explicit_min_nobs_warns(min_nobs, remedy):
    y, X = make_regression_data(100, 1)
    y[40:60] = np.nan
    with pytest.warns(bh.ShortWindowWarning, match=remedy):
        bh.rolling(y, X, window=10, min_nobs=min_nobs)


def test_warning_names_zero_weights():
    y, X = make_regression_data(100, 1)
    with pytest.warns(bh.ShortWindowWarning, match="zero weights"):
        bh.rolling(y, X, window=10, weights=np.arange(100.0) % 50)


def test_only_selected_full_length_windows_are_counted():
    y, X = make_regression_data(100, 1)
    bh.rolling(y, X, window=10, by=np.arange(100) // 9)
    y[20] = np.nan
    bh.rolling(y, X, window=10, at=np.arange(100) >= 30)
    with pytest.warns(bh.ShortWindowWarning, match="1 of the 10 "):
        bh.rolling(y, X, window=10, at=np.arange(100) % 10 == 9)


@pytest.mark.parametrize("window", ["60D", "2M"])
def test_a_duration_with_too_few_rows_warns(window):
    y, X = make_regression_data(2000, 1)
    time = np.busday_offset("2020-01-01", np.arange(2000))
    with pytest.warns(bh.ShortWindowWarning, match=r"100.0%.*spacing of the times"):
        bh.rolling(y, X, window=window, time=time, min_nobs=60)
    assert bh.rolling(y, X, window=window, time=time, min_nobs=35).nobs[-1] >= 35
