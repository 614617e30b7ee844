"""Updates an existing report with a run of some benchmarks, which may be from another machine.

The run becomes a separate part of the report, with its own environment, and the rows that it
replaces are removed from the earlier parts. No ratio combines the times of two runs.
"""

import re

from report import (
    SPEEDUP_TITLE,
    ChartRow,
    describe_environment,
    format_sections,
    write_speedup_chart,
)

PARTIAL_RUN_HEADING = "# Separate run"
PARTIAL_RUN_INTRODUCTION = (
    "These benchmarks were measured in the following environment. Each ratio compares two times "
    "from this run. Do not compare its times with those of another run."
)
TABLE_HEADER_LINE_COUNT = 2
# Captures the title and the body, which is one table or one list.
SECTION_PATTERN = re.compile(r"\n## (.+)\n\n((?:[|-] .*\n)+)")


def split_cells(line):
    return line.removeprefix("| ").removesuffix(" |").split(" | ")


def split_section(body):
    """Return the header lines of a table or list, and its other lines by their labels."""
    lines = body.splitlines()
    if body.startswith("- "):
        return [], {line.partition(":")[0]: line for line in lines}
    rows = {split_cells(line)[0]: line for line in lines[TABLE_HEADER_LINE_COUNT:]}
    return lines[:TABLE_HEADER_LINE_COUNT], rows


def remove_replaced_rows(report_text, new_sections):
    """Return `report_text` without the rows of `new_sections`, or any part that becomes empty."""

    def filter_section(match):
        title, body = match.groups()
        if title not in new_sections:
            return match[0]
        header, rows = split_section(body)
        _, new_rows = split_section(new_sections[title])
        lines = [line for label, line in rows.items() if label not in new_rows]
        return "\n".join([f"\n## {title}\n", *header, *lines, ""]) if lines else ""

    separator = f"\n{PARTIAL_RUN_HEADING}\n"
    first_part, *later_parts = SECTION_PATTERN.sub(filter_section, report_text).split(separator)
    return separator.join([first_part, *filter(SECTION_PATTERN.search, later_parts)])


def parse_chart_rows(report_text):
    """Yield a ChartRow for each row of the speedup tables in `report_text`."""
    for title, body in SECTION_PATTERN.findall(report_text):
        if title != SPEEDUP_TITLE:
            continue
        for line in split_section(body)[1].values():
            case_name, _, peer_text, speedup_text = split_cells(line.replace("\\", ""))
            speedups = [float(text) for text in speedup_text.split(" to ")]
            yield ChartRow(case_name, peer_text.rpartition(",")[0], speedups[0], speedups[-1])


def update_report(results, output_directory):
    """Add `results` to results.md and results.svg in `output_directory`. Return the added text."""
    sections = format_sections(results)
    if not sections:
        return ""
    paragraphs = [
        PARTIAL_RUN_HEADING,
        PARTIAL_RUN_INTRODUCTION,
        describe_environment(results.peer_environment),
    ]
    for title, text in sections.items():
        paragraphs += [f"## {title}", text]
    added_text = "\n" + "\n\n".join(paragraphs) + "\n"
    path = output_directory / "results.md"
    report_text = remove_replaced_rows(path.read_text(encoding="utf-8"), sections) + added_text
    write_speedup_chart(list(parse_chart_rows(report_text)), output_directory / "results.svg")
    path.write_text(report_text, encoding="utf-8")
    return added_text
