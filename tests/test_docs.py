"""The example scripts and the manual's Python blocks run, and the manual's links resolve."""

import re
import runpy

import matplotlib
import pytest

from samples import REPOSITORY_ROOT

matplotlib.use("Agg")


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY_ROOT.glob("examples/*.py")), ids=lambda path: path.name
)
def test_example_runs_and_prints_output(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out


PAGES_WITH_CODE = [
    path
    for path in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("path", PAGES_WITH_CODE, ids=lambda path: path.name)
def test_code_blocks_of_a_page_run_in_order(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(code, path.name, "exec"), namespace)
    assert "bh" in namespace


def test_relative_links_and_anchors_resolve():
    for page in [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for target, anchor in links:
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]
                assert anchor in slugs
