"""Workflow commands, which GitHub Actions shows as annotations."""

import json
from collections import Counter
from pathlib import Path

from eagle3_spec.render import summary
from eagle3_spec.render.terminal import safe_line
from eagle3_spec.report.validation import SEVERITIES, Finding, Report

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def render_github(reports: list[Report], root: Path) -> str:
    pairs = [(report, finding) for report in reports for finding in report.findings]
    # A step shows only its first few annotations.
    pairs.sort(key=lambda pair: SEVERITIES.index(pair[1].severity))
    lines = [
        _command("error", {"title": "Not checked"}, f"{report.source}: {report.incomplete}")
        for report in reports
        if report.incomplete
    ]
    lines += [_annotation(report, finding, root) for report, finding in pairs]
    for report in reports:
        lines.append(safe_line(f"{summary.status(report)} {summary.tally(report)} ({report.source})"))
        lines += [safe_line(f"  {label:<14}{text}") for label, text in summary.facts(report)]
    lines += [safe_line(summary.outcome_of_all(reports))] if len(reports) > 1 else []
    return "\n".join(lines) + "\n"


def step_outputs(reports: list[Report]) -> str:
    """The Action's outputs. JSON keeps a source's name on one line, whatever it holds."""
    found = Counter(finding.severity for report in reports for finding in report.findings)
    totals = {report.parameters.total if report.parameters else "" for report in reports}
    outputs = {
        "errors": found["error"],
        "warnings": found["warning"],
        "parameters": totals.pop() if len(totals) == 1 else "",
        "engines": ",".join(summary.engines_of_all(reports)),
        "failed": json.dumps([report.source for report in reports if not report.ok]),
    }
    return "\n".join(f"{name}={value}" for name, value in outputs.items())


def _annotation(report: Report, finding: Finding, root: Path) -> str:
    place = summary.repository_place(report, finding, root)
    properties = {"file": place[0].as_posix(), "line": str(place[1])} if place else {}
    text = ("" if place else f"{report.source}: ") + f"{finding.message} {finding.hint}"
    return _command(_COMMANDS[finding.severity], properties | {"title": finding.rule}, text)


def _command(name: str, properties: dict[str, str], text: str) -> str:
    pairs = (f"{key}={_data(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items())
    return f"::{name} {','.join(pairs)}::{_data(text)}"


def _data(text: str) -> str:
    return safe_line(text).replace("%", "%25")
