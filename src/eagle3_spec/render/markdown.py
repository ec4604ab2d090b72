"""A report for a pull request, a step summary or a model card. It names no folder of the machine that it ran on."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from eagle3_spec.render import summary
from eagle3_spec.render.markup import escape, table
from eagle3_spec.report.validation import Finding, Report

_FOLDERS = re.compile(r'(?<=")(?:~|\.\.)?/[^"]*/|(?<![^\s(])(?:~|\.\.)?/(?:[^\s/]+/)+')


def render_markdown(reports: list[Report]) -> str:
    blocks = list(map(_report, reports, summary.report_names(reports)))
    if len(reports) > 1:
        rows = ([escape(cell) for cell in row] for row in summary.overview(reports))
        blocks += [f"### {escape(summary.outcome_of_all(reports))}", table(("Draft", "Result", "Findings"), rows)]
    return "\n\n".join(blocks) + "\n"


def without_paths(text: str, known: Iterable[str | None]) -> str:
    return escape(shorten_paths(text, known))


def shorten_paths(text: str, known: Iterable[str | None]) -> str:
    """Cut each path to its last part. Only a known or a quoted path may have a space in it."""
    for path in filter(None, known):
        text = text.replace(path, f"…/{PurePath(path).name}") if path.startswith(("/", "~/", "../")) else text
    return _FOLDERS.sub("…/", text)


def _report(report: Report, name: str) -> str:
    blocks = [f"### {escape(name)}", f"**{summary.status(report)}** {escape(summary.tally(report))}"]
    if report.incomplete:
        blocks.append(f"Not completed: {without_paths(report.incomplete, (report.source, report.target))}")
    if report.findings:
        blocks.append(findings_table(report.findings))
    if facts := summary.facts(report):
        lines = (f"- **{label}**: {escape(text)}" if label else f"    - {escape(text)}" for label, text in facts)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def findings_table(findings: list[Finding]) -> str:
    return table(("Severity", "Rule", "Place", "Finding", "Mend"), map(_row, findings))


def _row(finding: Finding) -> list[str]:
    texts = (summary.path_of(finding), finding.message, finding.hint)
    return [finding.severity, f"`{finding.rule}`", *(without_paths(text, ()) for text in texts)]
