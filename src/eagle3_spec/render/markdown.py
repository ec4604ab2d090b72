"""A report for a pull request or a step summary."""

from eagle3_spec.render import summary
from eagle3_spec.render.markup import escape, table
from eagle3_spec.report.validation import Finding, Report


def render_markdown(reports: list[Report]) -> str:
    return "\n\n".join(map(_report, reports)) + "\n"


def _report(report: Report) -> str:
    blocks = [f"### {escape(report.source)}", f"**{summary.status(report)}** {summary.tally(report)}"]
    if report.incomplete:
        blocks.append(f"Not completed: {escape(report.incomplete)}")
    if report.findings:
        blocks.append(findings_table(report.findings))
    if facts := summary.facts(report):
        lines = (f"- **{label}**: {escape(text)}" if label else f"    - {escape(text)}" for label, text in facts)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def findings_table(findings: list[Finding]) -> str:
    return table(("Severity", "Rule", "Place", "Finding", "Mend"), map(_row, findings))


def _row(finding: Finding) -> list[str]:
    texts = (summary.place(finding), finding.message, finding.hint)
    return [finding.severity, f"`{finding.rule}`", *map(escape, texts)]
