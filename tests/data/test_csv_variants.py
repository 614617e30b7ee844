"""Each CSV variant, read with default options, gives the same fit or an error with the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from samples import each_frame_library, make_regression_data

HEADER = "g,y,x,date\n"
ROWS = """\
north,2.5,1,2024-01-01
south,1.5,4,2024-01-02
north,5.5,2,2024-01-03
south,3.5,8,2024-01-04
north,9.5,5,2024-01-05
south,4.5,7,2024-01-06
"""
CSV_TEXT = HEADER + ROWS
DESIGN_MATRIX = np.c_[np.ones(6), [1, 4, 2, 8, 5, 7], [0, 1] * 3]
EXPECTED_PARAMS = np.linalg.lstsq(DESIGN_MATRIX, [2.5, 1.5, 5.5, 3.5, 9.5, 4.5])[0]

each_reader = pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pd", "pl"])


def fit_csv_text(read_csv, text):
    return bh.ols("y ~ x + g", read_csv(io.BytesIO(text.encode())))


@each_reader
@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        "\ufeff" + CSV_TEXT,
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", ",\n"),
        HEADER + ",,,\n" + ROWS + "\n,,,\n",
        CSV_TEXT + '"",7.5,3,\n" ",8.5,6,\n',
    ],
    ids=["plain", "bom", "crlf", "trailing separator", "empty rows", "blank levels"],
)
def test_equivalent_files_give_the_same_fit(read_csv, text):
    assert_allclose(fit_csv_text(read_csv, text).params, EXPECTED_PARAMS)


MISREAD_FILES_BY_MESSAGE = {
    "separated by semicolons": CSV_TEXT.replace(",", ";"),
    "separated by tabs": CSV_TEXT.replace(",", "\t"),
    "separated by spaces": CSV_TEXT.replace(",", " "),
    "title, comment or empty rows": "Sales by region,,,\n" + CSV_TEXT,
    "' y' includes white space": HEADER.replace(",", ", ") + ROWS,
    "no header row": ROWS,
    "totals row: 'y' in row 7": CSV_TEXT + "Total,27.0,27,\n",
    "totals row: 'y' in row 8": CSV_TEXT + ",,,\nGrand total,27.0,,\n,,,\n",
    "totals row: 'y' in row 9": CSV_TEXT + ",,,\n,,,\nGesamt,27.0,27,\n",
    "totals row: 'y' in row 1 ": HEADER + "Total,27.0,,\n" + ROWS,
    "totals row: 'y' in row 2 ": HEADER + ",,,\nGesamt,27.0,27,\n" + ROWS,
    "totals row: 'y' in row 7 ": CSV_TEXT + "Total,27.0,,\nAverage,4.5,,\n",
    "totals row: 'y' in row 8 ": CSV_TEXT + ",,,\nSumme,27.0,27,\nMittel,4.5,4.5,\nSource,,,\n",
    "such as 'y' in row 7 .* repeats the header": CSV_TEXT + CSV_TEXT,
    "such as 'kg' in row 1": HEADER + ",,kg,\n" + ROWS,
    "such as '#REF!' in row 4": CSV_TEXT.replace(",8,", ",#REF!,"),
    "such as '1,008' in row 4": CSV_TEXT.replace(",8,", ',"1,008",'),
}


@each_reader
@pytest.mark.parametrize("message", MISREAD_FILES_BY_MESSAGE)
def test_misread_files_raise_with_the_cause(read_csv, message):
    with pytest.raises((bh.InputError, bh.InputTypeError), match=message):
        fit_csv_text(read_csv, MISREAD_FILES_BY_MESSAGE[message])


def test_carriage_return_error_names_the_line_terminator():
    with pytest.raises(bh.InputError, match="line terminator"):
        fit_csv_text(pl.read_csv, CSV_TEXT.replace("\n", "\r"))


@each_frame_library
@pytest.mark.parametrize("row_count", [30, 20_000])
def test_totals_row_raises_in_every_estimator(make_frame, row_count):
    y, x = make_regression_data(row_count, 1)
    columns = {"y": np.r_[y, y.sum()], "x": np.r_[x[:, 0], x.sum()]}
    data = make_frame(columns | {"g": ["a"] * row_count + ["TOTAL"]})
    for call in (
        lambda: bh.ols("I(2 * y) ~ x", data),
        lambda: bh.Accumulator("y ~ x").update(data),
        lambda: bh.ols_by("y ~ x", data, by="g"),
        lambda: bh.rolling("y ~ x", data, window=10),
    ):
        with pytest.raises(bh.InputError, match=f"totals row: 'y' in row {row_count + 1}"):
            call()
    assert len(bh.ols("y ~ x", {"y": y, "x": x}).predict(data)) == row_count + 1


def test_coincidental_sum_is_not_a_totals_row():
    assert bh.ols("y ~ x", {"y": [1, 2, 3, 6], "x": [1, 1, 2, 4], "g": [*"abcd"]}).nobs == 4


@each_frame_library
@pytest.mark.parametrize("dtype", [float, int])
def test_leading_total_and_total_before_a_mean_raise_in_long_tables(make_frame, dtype):
    y = np.arange(5000) % 7 + 1
    for row_number, values in ((1, np.r_[y.sum(), y]), (5001, np.r_[y, y.sum(), 4])):
        with pytest.raises(bh.InputError, match=f"totals row: 'y' in row {row_number} "):
            bh.ols("y ~ x", make_frame({"y": values.astype(dtype), "x": 2 * values}))


def test_geometric_series_has_no_totals_row():
    y = 0.5 ** np.arange(20)
    assert bh.ols("y ~ x", {"y": y, "x": 3 * y}).nobs == 20
