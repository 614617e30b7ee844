"""The tables and the chart that a run of the benchmarks ends with."""

import contextlib
import io
import platform
import re
from collections import defaultdict
from importlib import metadata

import cpuinfo
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import betahat as bh
from betahat.report.render import TextGrid, to_markdown

LIBRARIES = "numpy pandas polars statsmodels scikit-learn polars-ds polars-ols"


class Results:
    def __init__(self):
        self.races = {}
        self.seconds = defaultdict(dict)  # by race, then contender
        self.bytes = defaultdict(dict)
        self.digits = defaultdict(lambda: defaultdict(dict))  # by table, case, then contender
        self.notes = []
        self.peer_environment = None  # the versions in the subprocess, as text

    def add(self, race, contender, seconds, memory):
        self.races[race.name] = race
        self.seconds[race.name][contender], self.bytes[race.name][contender] = seconds, memory

    def split(self, figures, race):
        """Our figures and the peers', by contender."""
        own = figures[race.name]
        return ({n: own[n] for n in side if n in own} for side in (race.ours, race.peers))

    def contests(self):
        """Each race that has both sides: with our times, the fastest peer, and its time."""
        for race in self.races.values():
            ours, peers = self.split(self.seconds, race)
            if ours and peers:
                best = min(peers, key=peers.get)
                yield race, np.array([*ours.values()]), best, peers[best]


def _figure(value, digits=2):
    return np.format_float_positional(value, digits + (value >= 100), fractional=False, trim="-")


def _span(values, digits=2):
    return " to ".join(dict.fromkeys(_figure(v, digits) for v in (min(values), max(values))))


def _duration(*seconds):
    unit, size = (
        ("µs", 1e-6) if max(seconds) < 1e-3 else ("ms", 1e-3) if max(seconds) < 1 else ("s", 1)
    )
    return f"{_span(np.array(seconds) / size)} {unit}"


def _target(target, missed):
    return "" if target is None else f"{target:g}" + ", missed" * bool(missed)


def _speed(results):
    yield "Work", "betahat", "Fastest peer", "Times as fast", "Target"
    for race, ours, best, theirs in results.contests():
        ratios = theirs / ours
        verdict = _target(race.target, race.target and ratios.min() < race.target)
        yield race.name, _duration(*ours), f"{best}, {_duration(theirs)}", _span(ratios), verdict


def _relative(results):
    yield "Work", "betahat", "Against", "Times as long", "At most", "Peak MB"
    for race in results.races.values():
        ours, _ = results.split(results.seconds, race)
        if ours and race.within and (others := results.seconds.get(race.within[0])):
            ratios = [
                t / (others.get(name) or next(iter(others.values()))) for name, t in ours.items()
            ]
            verdict = _target(race.within[1], max(ratios) > race.within[1])
            memory = _megabytes(*next(results.split(results.bytes, race)).values())
            times = _duration(*ours.values()), race.within[0], _span(ratios, 3)
            yield race.name, *times, verdict, memory


def _by_peer(results, figures, show):
    yield "Work", "betahat", "Peers"
    for race, *_ in results.contests():
        ours, peers = results.split(figures, race)
        ranked = (f"{name}: {show(peers[name])}" for name in sorted(peers, key=peers.get))
        yield race.name, show(*ours.values()), "; ".join(ranked)


def _megabytes(*sizes):
    return f"{max(sizes) / 1e6:,.0f}"


def _digits(cases):
    names = list(dict.fromkeys(name for found in cases.values() for name in found))
    yield "Data", *names
    for case, found in cases.items():
        yield case, *(found.get(name, "") for name in names)


def _describe_environment(peer_environment):
    config = io.StringIO()
    with contextlib.redirect_stdout(config):
        bh.show_config()
    installed = {
        package.name.lower().replace("_", "-"): package.version
        for package in metadata.distributions()
    }
    versions = ", ".join(
        f"{name} {installed[name]}" for name in LIBRARIES.split() if name in installed
    )
    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    paragraphs = [
        f"```\n{config.getvalue()}CPU:     {processor}\n```",
        f"Peers on {platform.python_implementation()} {platform.python_version()}: {versions}.",
    ]
    if peer_environment:
        paragraphs.append(f"Peers in a subprocess on {peer_environment}.")
    return "\n\n".join(paragraphs)


def _chart(results, path):
    contests = [c for c in results.contests() if not c[0].name.endswith("10M")][::-1]
    figure = Figure(figsize=(8.5, 1 + 0.21 * len(contests)), layout="constrained")
    ax = figure.add_subplot(
        xscale="log", xlabel="Times as fast as the fastest peer, over our inputs"
    )
    for height, (_, ours, best, theirs) in enumerate(contests):
        ratios = theirs / ours
        colour = "C0" if ratios.min() >= 1 else "C3"
        ax.plot([1, ratios.min()], [height] * 2, color="0.88", linewidth=1)
        ax.plot([ratios.min(), ratios.max()], [height] * 2, "o-", color=colour, markersize=4)
        ax.text(
            1.12 * max(1, ratios.max()),
            height,
            best.partition(",")[0],
            va="center",
            size=7.5,
            color="0.4",
        )
    ax.axvline(1, color="0.3", linewidth=0.8)
    ax.set_yticks(range(len(contests)), [race.name for race, *_ in contests], size=8.5)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.margins(x=0.12, y=0.02)
    ax.spines[["top", "right", "left"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "betahat"}):
        figure.savefig(path, metadata={"Date": None})


def write(results, output_directory):
    """Write results.md and results.svg. Returns the text."""
    tables = {
        "Speed": _speed(results),
        "Speed against our own, or against one read": _relative(results),
        "Every peer's time": _by_peer(results, results.seconds, _duration),
        "Peak memory beyond the input, in MB": _by_peer(results, results.bytes, _megabytes),
    } | {f"Correct digits: {name}": _digits(cases) for name, cases in results.digits.items()}
    parts = [
        "# Benchmark results",
        "Written by `benchmarks/compare.py`. The [method](benchmarks.md) says how to read them.",
        _describe_environment(results.peer_environment),
        "![Speed against the fastest peer](results.svg)",
    ]
    for title, rows in tables.items():
        if len(rows := list(rows)) > 1:
            parts += [
                f"## {title}",
                _compact(to_markdown(TextGrid(rows, left_aligned_columns=range(len(rows[0]))))),
            ]
    if results.notes:
        parts += ["## Other figures", "\n".join(f"- {note}" for note in results.notes)]
    output_directory.mkdir(parents=True, exist_ok=True)
    _chart(results, output_directory / "results.svg")
    text = "\n\n".join(parts) + "\n"
    (output_directory / "results.md").write_text(text, encoding="utf-8")
    return text


def _compact(table):
    return re.sub(r"(?<= ) +|(?<=---)-+", "", table)
