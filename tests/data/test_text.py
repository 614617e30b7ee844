"""The rules that distinguish labels from misread numbers, and levels from their spellings."""

import re
from decimal import Decimal

import numpy as np
import pytest

import betahat as bh
from betahat.data.text import check_level_spellings, check_misread_numbers

NUMBER_FORMATS = [
    "{},50 €", "1 {}00", "1\u202f{}00", "\u2212{}", "2.{}E+03", "7{} kg", "7{}kg", "${},200.50",
    "-${}", "$-{}", "({}.50)", "($1,{}00)", "$ ({})", "{}%", "{},5 %", "₹{},00,000", "R$ {},50",
    "1'{}00", "1\u2019{}00", "USD {}.50", "Rs. {},000", "{}0 zł", "{}00円", "{}0 km/h", "{}0 m²",
    "{}0 sq ft", "2{} °C", "1.{}M", "{}00-", "'{}", " {} ", ".{}", "{}\u0665",
    "RM1{}.50", "Rp1{}.000", "S/ 1{}.50", "S/.1{}.50", "€ 1{},-", "kr 1{},-", "$1{}/hr",
    "1{} €/m2", "{}.5 per hour", "1{}.5*", "{}.5%***", "1{}.5 (p)", "1{}.5[1]", '="1{}"',
    "b'1{}.5'", "1.1{}D+03", "{}.e3",
]  # fmt: skip
DATETIME_FORMATS = [
    "2024-01-0{}", "0{}/01/2024", "{}.1.24", "2024-01-0{}T10:00:00+01:00", "1/{}/2024 3:00 PM",
    "{}-Jan-24", "January {}, 2024", "2024-01-0{} 10:00:00.5 UTC", "0{}:30", "0{}jan2020",
    "0{}JAN20:10:00:00",
]  # fmt: skip


@pytest.mark.parametrize("template", NUMBER_FORMATS + DATETIME_FORMATS)
def test_formatted_quantities_raise(template):
    values = [template.format(digit) for digit in range(1, 6)]
    target = "numbers" if template in NUMBER_FORMATS else "dates"
    expected = rf"such as {re.escape(repr(values[0]))} in row 8 .*to {target}.*C\(v\)"
    with pytest.raises(bh.InputTypeError, match=expected):
        check_misread_numbers("v", values, first_rows=range(7, 12), is_categorical=False)


@pytest.mark.parametrize("cell", [".", "-", "?", "n/a", "#N/A", "#DIV/0!", "Total", "v", "<5"])
@pytest.mark.parametrize("values", [["1.5", "2", "-3e2"], ["0", "1"], ["FALSE", "TRUE"]])
def test_error_quotes_the_non_numeric_cell(values, cell):
    with pytest.raises(bh.InputTypeError, match=f"such as {re.escape(repr(cell))}"):
        check_misread_numbers("v", [*values, cell], first_rows=None, is_categorical=False)


def test_placeholders_are_not_counted_as_labels():
    with pytest.raises(bh.InputTypeError):
        check_misread_numbers(
            "v",
            ["0", "1", ".", "-", "n/a", "#N/A", "v", "Total"],
            first_rows=None,
            is_categorical=False,
        )


def test_one_non_numeric_cell_is_found_among_many_values():
    values = list(map(str, range(100_000)))
    values[54_321] = "5,4"
    with pytest.raises(bh.InputTypeError, match="'5,4'"):
        check_misread_numbers("v", values, first_rows=None, is_categorical=False)


@pytest.mark.parametrize(
    "labels",
    [
        "18-24|25-34|35-44", "<18|18\u201364|65+", "Q1|Q2|Q3", "firm 12|firm 13", "L07|L08",
        "2020Q1|2021Q1", "2020-01|2020-02", "2019/20|2020/21", "1st|2nd|3rd|4th|5th|6th|7th",
        "1 poor|2 fair|3 good", "10A|10B|11A|11B", "3G|4G|5G", "(0, 3]|(3, 6]", "(0,3]|(3,6]",
        "$0-$10|$10-$20", "E11.9|E10.1", "#1|#2", "TRUE|FALSE", "yes|no|n/a", "+|-", "NA|EU",
        "0|1-5|6-10", "Golf|Civic|500", "18 to 24|25 to 64|65 and over", "",
        "0700.HK|0005.HK|0941.HK|7203.T", "600519.SS|601318.SS|600036.SS", "E11.65|E10.65|E11.21",
        "AC012345.10|AC012346.11", "401(k)|403(b)|457(b)", "3*|4*|5*", "1D2|1D3|2D4", "b'a'|b'b'",
        "Under $25k|$25k-$50k|$50k+", "$10-$20/hr|$20-$30/hr", "12ABC34|13ABD35", "1/A|2/A|3/A",
        "Rs. 12|Rs. 13|Rs. 14", "kr 12|kr 13|kr 14", "EUR12|EUR13|EUR14",
    ],
)  # fmt: skip
@pytest.mark.parametrize("is_categorical", [False, True])
def test_labels_are_accepted(labels, is_categorical):
    check_misread_numbers("v", labels.split("|"), first_rows=None, is_categorical=is_categorical)


@pytest.mark.parametrize(
    "values",
    [[1, 2, 3], ["1", "2"], ["0", "1", "2", "3+"], ["5 mg", "10 mg"], [Decimal(1)], [0, "yes"]],
)
def test_categorical_dtype_declares_numbers_to_be_levels(values):
    check_misread_numbers("v", values, first_rows=None, is_categorical=True)


@pytest.mark.parametrize("values", [[8, 10, "college"], ["8", "9", "college"], [8, 9, "12 years"]])
def test_partly_labeled_numbers_raise(values):
    with pytest.raises(bh.InputTypeError, match=f"mixed with labels, such as '{values[2]}'"):
        check_misread_numbers("v", values, first_rows=None, is_categorical=True)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["North", "north "], "'North' and 'north '"),
        ([" a", "a"], "' a' and 'a'"),
        (["New  York", "New York"], "'New  York' and 'New York'"),
        (["New\xa0York", "New York"], r"'New\xa0York' and 'New York'"),
        (["caf\xe9", "cafe\u0301"], r"'caf\xe9' and 'cafe\u0301'"),
        (["\ufeffa", "a"], r"'\ufeffa' and 'a'"),
        (["a\0b", "A\0b"], r"'a\x00b' and 'A\x00b'"),
    ],
)
def test_spellings_of_one_level_raise(spellings, expected):
    with pytest.raises(bh.InputError, match=re.escape(expected) + r".*C\(g, levels="):
        check_level_spellings("g", [spellings[0], "South", 3, spellings[1]])


@pytest.mark.parametrize("values", [[], [1, 2], ["ab", "a b"], ["café", "cafe"], ["", " ", "A"]])
def test_distinct_levels_are_accepted(values):
    check_level_spellings("g", values)


def test_error_identifies_a_repeated_header():
    with pytest.raises(bh.InputTypeError, match="repeats the header"):
        check_misread_numbers("v", ["1", "2", "v"], first_rows=None, is_categorical=False)


@pytest.mark.parametrize(
    "values",
    [
        ["2 door", "4 door"],
        ["36 months", "60 months"],
        ["2wd", "4wd", "fwd"],
        ["10mg", "20mg", "placebo"],
        ["1 star", "2 stars", "3 stars"],
        ["1980s", "1990s", "2000s"],
        ["20s", "30s", "40s"],
    ],
)
def test_decades_and_suffixes_of_fewer_than_three_integers_are_labels(values):
    check_misread_numbers("v", values, first_rows=None, is_categorical=False)


@pytest.mark.parametrize(
    "template", ["Rs. {:.0f}", "kr {:.0f}", "EUR{:.0f}", "R{:.2f}", "kr {:.1f}"]
)
def test_many_prefixed_amounts_raise(template):
    amounts = np.random.default_rng(0).lognormal(6, 1, 100)
    with pytest.raises(bh.InputTypeError, match="'price' holds text"):
        bh.ols("y ~ price", {"y": amounts, "price": list(map(template.format, amounts))})


@pytest.mark.parametrize(("template", "step"), [("id {}", 1), ("SIC{:04}", 97), ("store {}", 97)])
def test_many_identifiers_are_labels(template, step):
    labels = [template.format(step * number) for number in range(1, 41)]
    assert bh.ols("y ~ g", {"y": np.arange(80.0) ** 2, "g": labels * 2}).rank == 40
