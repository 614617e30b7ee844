"""Regression tables, the rendering of results, and the alignment of terms across fits."""

import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import betahat as bh
from samples import SMALL_X, SMALL_Y, make_autocorrelated_data

MARKUP_NAME = "<b>&_%|"  # has special characters of HTML, LaTeX and Markdown


def make_markup_table():
    data = {MARKUP_NAME: SMALL_Y, MARKUP_NAME + "$x$": SMALL_X, "g": list("aabbcc")}
    fit = bh.ols(f"`{MARKUP_NAME}` ~ `{MARKUP_NAME}$x$`", data)
    return bh.table({MARKUP_NAME: fit, "[2]": fit.with_cov(bh.Cluster("g"))})


def test_table_has_the_expected_rows_and_number_formats():
    data = pd.DataFrame({"y": SMALL_Y, "x": SMALL_X, "g": list("aabbcc")})
    fits = [bh.ols("y ~ x", data), bh.ols("I(y / 1e6) ~ x + g - 1", data, cov="HC1")]
    assert bh.table(fits, keep=["x", "g"]).to_frame()["term"][::2][:4].tolist() == [
        "x",
        "g[a]",
        "g[b]",
        "g[c]",
    ]
    assert repr(bh.table(fits[0], ["simple"], digits=2)).splitlines() == [
        "term             simple",
        "Intercept          0.40",
        "                 (0.90)",
        "x                0.89**",
        "                 (0.23)",
        "-----------------------",
        "Response              y",
        "Covariance    classical",
        "Observations          6",
        "R²                 0.78",
        "Standard errors in parentheses.",
        "* p < 0.1, ** p < 0.05, *** p < 0.01",
    ]
    small_value_cells = bh.table(fits, stars=())["(2)"]
    assert list(small_value_cells[:3]) == ["", "", f"{fits[1].params[0]:.2e}"]


def test_footer_names_each_estimator():
    y, X = make_autocorrelated_data(60, 1)
    fits = [
        bh.prais_winsten(y, X),
        bh.ols(y, X, absorb=np.arange(60) % 3),
        bh.fama_macbeth(y, X, by=np.arange(60) // 10),
    ]
    assert "Estimator Prais-Winsten OLS Fama-MacBeth Absorbed absorb" in " ".join(
        str(bh.table(fits)).split()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["z"]}, "z"),
        ({"names": ["a", "b"]}, "distinct name for each"),
        ({"stars": (5,)}, "p-values"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bh.table([bh.ols(SMALL_Y, SMALL_X)], **options)


class ParsedHtml(HTMLParser):
    """The tag names and the text of an HTML fragment."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_html_repr_of_every_result_escapes_names():
    y, X = make_autocorrelated_data(40, 1)
    data = {"y": y, MARKUP_NAME: X[:, 0], "g": [MARKUP_NAME, "b"] * 20}
    formula = f"y ~ `{MARKUP_NAME}`"
    fit = bh.ols(formula, data)
    results_with_name = [
        fit,
        fit[MARKUP_NAME],
        fit.test(f"`{MARKUP_NAME}` = 0"),
        bh.multipliers(fit, MARKUP_NAME, 2),
        make_markup_table(),
        bh.ols_by(formula, data, by="g"),
        bh.ols_many(formula, data),
        bh.prais_winsten(formula, data),
        bh.rolling(np.c_[y, y], {MARKUP_NAME: X[:, 0]}, window=9),
        bh.anova(fit, by_term=True),
    ]
    results_without_name = [
        fit.prediction(data),
        bh.influence(fit),
        bh.durbin_watson(fit),
        bh.diagnose(fit),
    ]
    for result in results_with_name + results_without_name:
        parsed_html = ParsedHtml(result._repr_html_())
        assert parsed_html.tags <= {"table", "thead", "tbody", "tr", "th", "td", "p", "br", "span"}
        assert MARKUP_NAME in parsed_html.text or any(
            result is other for other in results_without_name
        )
        assert len(repr(result).splitlines()) <= 13


def test_markdown_escapes_column_separators():
    lines = make_markup_table().to_markdown().splitlines()
    assert lines[4].startswith(r"| \<b\>\&\_%\|\$x\$ |")
    assert {line.replace(r"\|", "").count("|") for line in lines[:-4]} == {4}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    body = (
        make_markup_table().to_latex()
        + bh.diagnose(bh.ols(*make_autocorrelated_data(40, 2))).to_latex()
    )
    text = rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "table.tex").write_text(text, encoding="utf-8")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout


def make_interaction_data():
    rng = np.random.default_rng(0)
    data = dict(zip("yxzw", rng.normal(size=(4, 60)), strict=True))
    return data | {"g": rng.choice(["a:b", "c:d", "(e, f]"], 60)}


def test_interaction_has_one_row_regardless_of_factor_order():
    data = make_interaction_data()
    fits = [bh.ols("y ~ x:z + g*w", data), bh.ols("y ~ z:x + w*g", data)]
    actual = bh.table(fits).to_frame()
    assert [name for name in actual["term"] if name][:8] == [*fits[0].names, "Response"]
    assert list(actual["(1)"]) == list(actual["(2)"])
    for keep in (["x:z", "g:w"], ["z:x", "w:g"]):
        actual = bh.table(fits, keep=keep).to_frame()
        assert list(actual["term"][:8:2]) == ["x:z", "g[T.a:b]:w", "g[T.c:d]:w", "Response"]


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_compare_does_not_list_a_reordered_interaction_as_added(cov):
    data = make_interaction_data()
    large = bh.ols("y ~ w + z:x", data, cov=cov)
    actual = bh.compare(bh.ols("y ~ x:z", data), large)
    assert "Null that 'w' add nothing" in str(actual)
    assert actual.statistic == pytest.approx(large.tvalues[1] ** 2)


@pytest.mark.parametrize("cov", ["classical", "HC1"])
@pytest.mark.parametrize("formula", ["y ~ x*z", "y ~ 0 + x + z"])
@pytest.mark.parametrize(
    ("y_unit", "x_unit"), [(1e-310, 1), (1, 1e-310), (1e-310, 1e-310), (1e-300, 1e300)]
)
def test_anova_does_not_depend_on_units(y_unit, x_unit, formula, cov):
    data = make_interaction_data()
    scaled = data | {"y": data["y"] * y_unit, "x": data["x"] * x_unit}
    actual, expected = (
        bh.anova(bh.ols(formula, dataset, cov=cov), by_term=True) for dataset in (scaled, data)
    )
    for column in ("F", "pvalue", "partial_rsquared"):
        np.testing.assert_allclose(actual[column], expected[column], rtol=1e-9)
