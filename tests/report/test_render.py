import numpy as np

import betahat as bh
from samples import SMALL_X, SMALL_Y

NAME_WITH_MARKUP = "<b>&_%|\n"


def test_summary_reports_coefficients_goodness_of_fit_and_anova():
    summary = bh.ols("y ~ x", {"y": np.r_[SMALL_Y, np.nan], "x": np.r_[SMALL_X, 1]}).summary()
    normalized_text = " ".join(summary.split())
    assert "y, 6 observations (1 dropped)" in normalized_text
    assert "x 0.8857143 0.2321154 3.81584 0.01885 * 0.2412587 1.53017" in normalized_text
    assert "Multiple R 0.8857143 R² 0.7844898 Adjusted R² 0.7306122" in normalized_text
    assert "Regression 1 13.72857 13.72857 14.56061 0.01885 Residual 4 3.771429" in normalized_text
    assert repr(summary) == summary


def test_summary_escapes_names():
    summary = bh.ols({NAME_WITH_MARKUP: SMALL_Y}, {NAME_WITH_MARKUP + "x": SMALL_X}).summary()
    assert "<b>" not in summary._repr_html_()
    assert summary._repr_html_().count("&lt;b&gt;&amp;_%|\\n") == 2
    assert summary.count("<b>&_%|\\n") == 2


def test_table_escapes_names_in_every_format():
    table = bh.Table({"term": np.array([NAME_WITH_MARKUP]), "value": np.array([1.5])})
    assert "&lt;b&gt;&amp;_%|" in table.to_html()
    assert table.to_markdown().splitlines()[2].startswith(r"| \<b\>\&\_%\|\\n |")
    assert r"\textless{}b\textgreater{}\&\_\%\textbar{}\textbackslash{}n &" in table.to_latex()
