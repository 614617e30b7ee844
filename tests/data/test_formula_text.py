"""Checks of text columns in formulas: numbers stored as text, and variant spellings of a level."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.data.formula import column_reader
from samples import each_frame_library

Y = np.array([2.0, 1, 5, 3, 9, 4, 8, 6])
PRICES = [f"100{digit},50 €" for digit in (1, 4, 2, 1, 4, 2, 1, 4)]
NUMERIC_FORMULAS = [
    "y ~ x",
    "y ~ lag(x)",
    "y ~ I(x*2)",
    "y ~ log(x)",
    "y ~ diff(x)",
    "y ~ I(x > 3)",
    "y ~ I(x == 3)",
    "y ~ I(x > '1002')",
    "y ~ np.where(y > 3, x, x)",
    "y ~ double_values(x)",
    "y ~ C(x) + I(x*2)",
    "x ~ y",
    "log(x) ~ y",
]


def double_values(values):
    return 2 * values


def parse_price(values):
    return np.array([float(value[:4]) for value in values])


@each_frame_library
@pytest.mark.parametrize("formula", [*NUMERIC_FORMULAS, "y ~ scale(x)"])
def test_numbers_stored_as_text_raise_in_any_expression(make_frame, formula):
    with pytest.raises(bh.InputTypeError, match=r"holds text, such as '100\d,50 €' in row"):
        bh.ols(formula, make_frame({"y": Y, "x": PRICES}))


@pytest.mark.parametrize("formula", NUMERIC_FORMULAS)
def test_numbers_stored_as_text_raise_in_streams(formula):
    with pytest.raises(bh.InputTypeError, match=r"holds text, such as '100\d,50 €'"):
        bh.ols(formula, pl.LazyFrame({"y": Y, "x": PRICES}))


@pytest.mark.parametrize("term", ["x", "I(x)"])
def test_text_check_uses_the_values_of_all_chunks(term):
    labels = ["1", "1", "none", "none", "many", "many", "few", "few"]
    accumulator = bh.Accumulator(f"y ~ {term}")
    for start in range(0, 8, 2):
        accumulator.update({"y": Y[start : start + 2], "x": labels[start : start + 2]})
    assert_allclose(accumulator.fit().params, [1.5, 5.5, 5, 2.5])
    accumulator = bh.Accumulator(f"y ~ {term}").update({"y": Y, "x": Y**2})
    with pytest.raises(bh.InputTypeError, match=r"such as '\.'"):
        accumulator.update({"y": Y[:3], "x": ["1.5", ".", "2"]})


@pytest.mark.parametrize(
    ("term", "expected_rank"),
    [
        ("C(x)", 3),
        ("C(lag(x))", 3),
        ("I(x == '1001,50 €')", 2),
        ("I(x in ('1001,50 €'))", 2),
        ("np.isin(x, ['1001,50 €'])", 2),
        ("np.where(x == '1001,50 €', 'a', 'b')", 2),
        ("parse_price(x)", 2),
        ("lag(y, by=x)", 2),
    ],
)
def test_text_that_is_used_as_labels_is_not_checked(term, expected_rank):
    assert bh.ols(f"y ~ {term}", {"y": Y, "x": PRICES}).rank == expected_rank


def test_categorical_with_numeric_and_text_levels_raises():
    educ = pd.Categorical.from_codes([0, 1, 2, 3] * 2, [8, 10, "high school", 16], ordered=True)
    data = pd.DataFrame({"y": Y, "educ": educ})
    for term in ("educ", "lag(educ)", "I(educ * 2)", "log(educ)"):
        with pytest.raises(bh.InputTypeError, match="'high school'"):
            bh.ols(f"y ~ {term}", data)
    with pytest.raises(bh.InputTypeError, match="'high school'"):
        bh.Accumulator("y ~ educ").update(data).fit()
    accumulator = bh.Accumulator("y ~ C(educ)").update(data[:3]).update(data[3:])
    assert_allclose(accumulator.fit().params, [5.5, -3, 1, -1])


@pytest.mark.parametrize("spellings", [["North", "north "], ["caf\u00e9", "cafe\u0301"]])
@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_variant_spellings_of_a_level_raise_unless_declared(make_frame, spellings):
    levels = [*spellings, "South", "West"]
    data = make_frame({"y": Y, "g": levels * 2})
    for term in ("g", "C(g)", "lag(g)"):
        with pytest.raises(bh.InputError, match="differ only in"):
            bh.ols(f"y ~ {term}", data)
    assert_allclose(bh.ols("y ~ C(g, levels=levels)", data).params, [5.5, -3, 1, -1])


def test_a_column_is_factorized_once(monkeypatch):
    encoded_names = []
    encode_key = column_reader.encode_key

    def record_call(column, name, row_count):
        encoded_names.append(name)
        return encode_key(column, name, row_count)

    monkeypatch.setattr(column_reader, "encode_key", record_call)
    monkeypatch.setattr("betahat.data.formula.evaluator.encode_key", record_call)
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=99), "x": rng.normal(size=99), "g": rng.choice(list("abc"), 99)}
    bh.ols("y ~ g + lag(g) + C(lag(g, 2)) + I(g == 'a'):x", data)
    assert encoded_names == ["g"]


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize("marker", ["NA", "#N/A", ".", "nan", "NULL"])
def test_missing_value_marker_raises_unless_declared(make_frame, marker):
    data = make_frame({"y": Y, "g": ["EU", marker] * 4})
    for formula in ("y ~ g", "y ~ C(g)"):
        with pytest.raises(bh.InputError, match=f"level '{marker}'.* null.*levels="):
            bh.ols(formula, data)
    assert_allclose(bh.ols(f"y ~ C(g, levels=['EU', '{marker}'])", data).params, [6, -2.5])


@pytest.mark.parametrize("level", ["None", "none", "-", "Na", "Nan"])
def test_words_that_resemble_markers_are_levels(level):
    assert bh.ols("y ~ g", {"y": Y, "g": ["EU", level] * 4}).nobs == 8


@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize("accented_level", ["\xc9vry", "E\u0301vry"])
def test_reference_level_does_not_depend_on_unicode_form(make_frame, accented_level):
    fit = bh.ols("y ~ g", make_frame({"y": Y, "g": ["Paris", accented_level] * 4}))
    assert_allclose(fit.params, [6, -2.5])
