"""A report for a person."""

from eagle3_spec.render import summary
from eagle3_spec.render.terminal import Terminal, safe_line
from eagle3_spec.report.validation import Finding, Report
from eagle3_spec.wording import listing

SEVERITY_STYLES = {"error": "red", "warning": "yellow", "note": "blue"}
_STATUS_STYLES = {"PASSED": "green", "FAILED": "red", "INCOMPLETE": "yellow"}
_COLUMN = 16


def render_text(reports: list[Report], terminal: Terminal) -> str:
    blocks = [_report(report, summary.facts(report), report.findings, terminal) for report in reports]
    return "\n\n".join([*blocks, *([_overview(reports, terminal)] if len(reports) > 1 else [])]) + "\n"


def render_problems(reports: list[Report], terminal: Terminal) -> str:
    """Only what is wrong, so nothing at all for drafts that pass without a warning."""
    blocks = []
    for report in reports:
        if (findings := [item for item in report.findings if item.severity != "note"]) or not report.ok:
            blocks.append(_report(report, [], findings, terminal))
    if len(reports) > 1 and not all(report.ok for report in reports):
        blocks.append(terminal.paint(summary.outcome_of_all(reports), "bold"))
    return "\n\n".join(blocks) + "\n" if blocks else ""


def _report(report: Report, facts: list[tuple[str, str]], findings: list[Finding], terminal: Terminal) -> str:
    status, title = summary.status(report), terminal.paint(report.source, "bold")
    head = [title, *(terminal.row(label, text, _COLUMN) for label, text in facts)]
    foot = [terminal.led_by(status, summary.tally(report), _STATUS_STYLES[status])]
    if report.incomplete:
        foot.append(terminal.paragraph(report.incomplete, 2))
    blocks = [head, *(finding_lines(finding, terminal) for finding in findings), foot]
    return ("\n\n" if findings else "\n").join("\n".join(block) for block in blocks)


def _overview(reports: list[Report], terminal: Terminal) -> str:
    rows = [(safe_line(name), status, detail) for name, status, detail in summary.overview(reports)]
    names, statuses = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [
        f"{name:<{names}}  {terminal.paint(status.ljust(statuses), _STATUS_STYLES[status])}  {safe_line(detail)}"
        for name, status, detail in rows
    ]
    return "\n".join([*lines, terminal.paint(summary.outcome_of_all(reports), "bold")])


def finding_lines(finding: Finding, terminal: Terminal) -> list[str]:
    title = terminal.paint(f"{finding.severity}[{finding.rule}]", SEVERITY_STYLES[finding.severity])
    path = terminal.paint(summary.path_of(finding), "dim")
    lines = [f"{title} {path}".rstrip(), terminal.paragraph(finding.message, 2)]
    if any(name not in finding.message for name in finding.tensors):
        lines.append(terminal.row("tensors", listing(finding.tensors, 6), 11))
    return [*lines, terminal.row("mend", finding.hint, 11, "green")]
