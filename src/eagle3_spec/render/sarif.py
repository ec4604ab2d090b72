"""SARIF 2.1.0, for code scanning."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from eagle3_spec.render import summary
from eagle3_spec.render.jsonlines import dump_json
from eagle3_spec.report.validation import Finding, Report
from eagle3_spec.rules.catalog import RULES
from eagle3_spec.rules.registry import Rule
from eagle3_spec.version import __version__
from eagle3_spec.wording import printable

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def render_sarif(reports: list[Report], root: Path) -> str:
    driver = {"name": "eagle3-spec", "version": __version__, "rules": list(map(_descriptor, RULES.values()))}
    invocation = {
        "executionSuccessful": not any(report.incomplete for report in reports),
        "toolExecutionNotifications": [item for report in reports for item in _notifications(report)],
    }
    results = [_result(report, finding, root) for report in reports for finding in report.findings]
    run = {"tool": {"driver": driver}, "invocations": [invocation], "results": results}
    return dump_json({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _message(text: str) -> dict[str, str]:
    """Even in plain text, SARIF reads [text](target) as a link and {0} as a placeholder."""
    return {"text": printable(text).replace("](", "] (").replace("{", "{{").replace("}", "}}")}


def _descriptor(rule: Rule) -> dict[str, Any]:
    what, why, mend = rule.sections
    return {
        "id": rule.slug,
        "shortDescription": _message(what),
        "fullDescription": _message(f"{what} {why}"),
        "help": _message(mend),
        "defaultConfiguration": {"level": rule.severity},
        "properties": {"tags": [rule.family.name]},
    }


def _notifications(report: Report) -> list[dict[str, Any]]:
    notes = [("note", f"{skip.rule} was not checked: {skip.reason}") for skip in report.skipped]
    notes += [("error", report.incomplete)] if report.incomplete else []
    return [{"level": level, "message": _message(f"{report.source}: {text}")} for level, text in notes]


def _result(report: Report, finding: Finding, root: Path) -> dict[str, Any]:
    on_the_hub = Path(finding.file or "config.json"), finding.line or 1
    path, line = summary.repository_place(report, finding, root) or on_the_hub
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix())
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}
    if finding.tensors:
        names = dict.fromkeys(map(printable, finding.tensors))
        location["logicalLocations"] = [{"name": name, "kind": "member"} for name in names]
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.severity,
        "message": _message(f"{finding.message} {finding.hint}"),
        "locations": [location],
        "properties": {"source": printable(report.source)},
    }
