"""The text report. The findings come first, because they say what to do. The result is the last line."""

from eagle3_spec.render import summary
from eagle3_spec.render.details import LabelledRow, detail_rows
from eagle3_spec.render.terminal import Terminal, safe_line
from eagle3_spec.report.validation import Finding, Report
from eagle3_spec.wording import listing

_MAX_LISTED_TENSORS = 50
SEVERITY_STYLES = {"error": "red", "warning": "yellow", "note": "blue"}
_STATUS_STYLES = {"PASSED": "green", "FAILED": "red", "INCOMPLETE": "yellow"}


def render_text(reports: list[Report], terminal: Terminal, verbose: bool = False) -> str:
    blocks = [_report(report, report.findings, detail_rows(report, verbose), terminal, verbose) for report in reports]
    if len(reports) > 1:
        blocks.append(_overview(reports, terminal))
    return "\n\n".join(blocks) + "\n"


def render_problems(reports: list[Report], terminal: Terminal) -> str:
    """Render only the errors and warnings. A draft that passes without a warning prints nothing."""
    blocks = []
    for report in reports:
        findings = [finding for finding in report.findings if finding.severity != "note"]
        if findings or not report.ok:
            blocks.append(_report(report, findings, [], terminal))
    if len(reports) > 1 and not all(report.ok for report in reports):
        blocks.append(terminal.paint(summary.outcome_of_all(reports), "bold"))
    return "\n\n".join(blocks) + "\n" if blocks else ""


def _report(
    report: Report, findings: list[Finding], rows: list[LabelledRow], terminal: Terminal, verbose: bool = False
) -> str:
    blocks = [[terminal.paint(report.source, "bold")]]
    if report.incomplete:
        blocks.append([terminal.paint("not completed", "yellow"), terminal.paragraph(report.incomplete, 2)])
    blocks += [finding_lines(finding, terminal, verbose) for finding in findings]
    separator = "\n\n" if len(blocks) > 1 else "\n"  # a complete report without findings has no blank lines
    if rows:
        column = max(len(label) for label, _ in rows) + 4
        blocks.append([terminal.row(label, text, column) for label, text in rows])
    status, rest = summary.result_line(report).split(" ", 1)
    blocks.append([terminal.led_by(status, rest, _STATUS_STYLES[summary.status(report)])])
    return separator.join("\n".join(block) for block in blocks)


def _overview(reports: list[Report], terminal: Terminal) -> str:
    rows = [(safe_line(name), status, detail) for name, status, detail in summary.overview(reports)]
    name_width = max(len(name) for name, _, _ in rows)
    status_width = max(len(status) for _, status, _ in rows)
    lines = []
    for name, status, detail in rows:
        painted_status = terminal.paint(status.ljust(status_width), _STATUS_STYLES[status])
        lines.append(f"{name.ljust(name_width)}  {painted_status}  {safe_line(detail)}")
    return "\n".join([*lines, terminal.paint(summary.outcome_of_all(reports), "bold")])


def finding_lines(finding: Finding, terminal: Terminal, verbose: bool = False) -> list[str]:
    title = terminal.paint(f"{finding.severity}[{finding.rule}]", SEVERITY_STYLES[finding.severity])
    path = terminal.paint(summary.file_and_line(finding), "dim")
    lines = [f"{title} {path}".rstrip(), terminal.paragraph(finding.message, 2)]
    # A message usually names only the first few tensors, so --verbose adds a longer list.
    if verbose and any(name not in finding.message for name in finding.tensors):
        lines.append(terminal.row("tensors:", listing(finding.tensors, _MAX_LISTED_TENSORS), 11))
    return [*lines, terminal.row("help:", finding.hint, 8, "green")]
