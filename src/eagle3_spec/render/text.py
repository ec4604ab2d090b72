"""A report for a person."""

from eagle3_spec.render import summary
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.report.validation import Finding, Report
from eagle3_spec.wording import listing

SEVERITY_STYLES = {"error": "red", "warning": "yellow", "note": "blue"}
_STATUS_STYLES = {"PASSED": "green", "FAILED": "red", "INCOMPLETE": "yellow"}
_COLUMN = 16


def render_text(reports: list[Report], terminal: Terminal) -> str:
    blocks = [_report(report, terminal) for report in reports]
    if len(reports) > 1:
        blocks.append(terminal.paint(f"{sum(report.ok for report in reports)} of {len(reports)} passed", "bold"))
    return "\n\n".join(blocks) + "\n"


def _report(report: Report, terminal: Terminal) -> str:
    status, title = summary.status(report), terminal.paint(report.source, "bold")
    facts = [terminal.row(label, text, _COLUMN) for label, text in summary.facts(report)]
    foot = [f"{terminal.paint(status, _STATUS_STYLES[status])} {summary.tally(report)}"]
    if report.incomplete:
        foot.append(terminal.paragraph(report.incomplete, 2))
    blocks = [[title, *facts], *(finding_lines(finding, terminal) for finding in report.findings), foot]
    return "\n\n".join("\n".join(block) for block in blocks)


def finding_lines(finding: Finding, terminal: Terminal) -> list[str]:
    title = terminal.paint(f"{finding.severity}[{finding.rule}]", SEVERITY_STYLES[finding.severity])
    place = terminal.paint(summary.place(finding), "dim")
    lines = [f"{title} {place}".rstrip(), terminal.paragraph(finding.message, 2)]
    if any(name not in finding.message for name in finding.tensors):
        lines.append(terminal.row("tensors", listing(finding.tensors, 6), 11))
    return [*lines, terminal.row("mend", finding.hint, 11, "green")]
