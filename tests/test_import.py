"""Import-time behavior, environment variables, and documentation of the public names."""

import inspect
import os
import re
import subprocess
import sys
from enum import Enum
from importlib import metadata

import pytest

import betahat as bh
from betahat.engine.runtime.kernels import AVAILABLE_SIMD_LEVELS
from samples import REPOSITORY_ROOT


def run_python(script, **environment):
    """Run `script` in a new interpreter, with `environment` added to its environment variables."""
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )


def test_array_fit_imports_no_data_frame_or_formula_library():
    script = (
        "import sys, betahat as bh; bh.ols([1, 2, 4], [1, 2, 3]).summary(); "
        "print({'pandas', 'formulaic', 'narwhals', 'scipy.stats', 'tqdm'} & set(sys.modules))"
    )
    assert run_python(script).stdout.strip() == "set()"


def test_environment_variables_set_simd_level_and_thread_count():
    script = "import betahat; betahat.show_config()"
    simd_level = AVAILABLE_SIMD_LEVELS[0]
    output = run_python(script, BETAHAT_SIMD=simd_level, BETAHAT_NUM_THREADS="3").stdout
    assert f"SIMD:    {simd_level}" in output
    assert "Threads: 3" in output
    assert "BETAHAT_SIMD is 'mmx'" in run_python(script, BETAHAT_SIMD="mmx").stderr
    assert "BETAHAT_NUM_THREADS must be" in run_python(script, BETAHAT_NUM_THREADS="all").stderr


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"PYTHON_CPU_COUNT": "5", "OMP_NUM_THREADS": ""}, 5),
        ({"PYTHON_CPU_COUNT": "5", "OMP_NUM_THREADS": "1"}, 1),
        ({"PYTHON_CPU_COUNT": "5", "OMP_NUM_THREADS": "3,1"}, 3),
        ({"OMP_NUM_THREADS": "1", "BETAHAT_NUM_THREADS": "4"}, 4),
    ],
)
def test_default_thread_count_respects_process_limits(environment, expected):
    output = run_python("import betahat; betahat.show_config()", **environment).stdout
    assert f"Threads: {expected}\n" in output


def test_formula_resolves_lazy_imports_of_the_caller():
    script = (
        "lazy from scipy.special import expit\n"
        "import betahat as bh\n"
        "print(bh.ols('y ~ expit(x)', {'y': [1, 2, 4], 'x': [0, 1, 2]}).nobs)"
    )
    assert run_python(script).stdout.strip() == "3"


def test_version_matches_package_metadata():
    assert bh.__version__ == metadata.version("betahat")


def iterate_public_objects():
    """Yield (name, object) for each public function and class."""
    for module in (bh, bh.plot):
        for name in module.__all__:
            yield name, getattr(module, name)
    yield "LinearRegression", bh.sklearn.LinearRegression


def test_public_names_have_docstrings():
    for name, value in iterate_public_objects():
        assert value.__doc__, name
        for member_name, member in inspect.getmembers(value if inspect.isclass(value) else None):
            module_name = getattr(getattr(member, "fget", member), "__module__", None) or ""
            if module_name.startswith("betahat") and not member_name.startswith("_"):
                assert inspect.getdoc(member), f"{name}.{member_name}"


def has_public_constructor(cls):
    """Whether betahat defines the parameters of `cls`, and they are not a fit's internal state."""
    if issubclass(cls, BaseException | Enum):
        return False
    return list(inspect.signature(cls).parameters) != ["state"]


def iterate_public_callables():
    """Yield (name, callable) for each public function, class and method that betahat defines."""
    for name, value in iterate_public_objects():
        if not inspect.isclass(value):
            yield name, value
            continue
        if has_public_constructor(value):
            yield name, value
        for member_name, member in inspect.getmembers(value, callable):
            module_name = getattr(member, "__module__", None) or ""
            if module_name.startswith("betahat") and member_name[0] != "_":
                yield f"{name}.{member_name}", member


def find_undocumented_parameters(value):
    """Return the parameters of `value` that have no entry under "Args:" in its docstring."""
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.getdoc(value), re.MULTILINE)
    documented = re.findall(r"^ {4}\**(\w+): \S", section[1], re.MULTILINE) if section else []
    return [
        name
        for name in inspect.signature(value).parameters
        if name not in ("self", *documented) and not name.startswith("_")
    ]


def test_docstrings_describe_every_parameter():
    undocumented = {
        name: parameters
        for name, value in iterate_public_callables()
        if (parameters := find_undocumented_parameters(value))
    }
    assert undocumented == {}


def test_api_reference_lists_every_signature():
    reference = (REPOSITORY_ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name, value in iterate_public_objects():
        if not inspect.isfunction(value):
            assert re.search(rf"`(\w+\.)?{name}[`(]", reference), name
            continue
        prefix = "plot." if value.__module__.startswith("betahat.plot") else ""
        parameters = ", ".join(inspect.signature(value).parameters)
        assert f"`{prefix}{name}({parameters})`" in reference.replace("*, ", "")
