"""The report formats that CI systems read: GitHub annotations, JUnit XML and SARIF 2.1.0."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from eagle3_spec.io.containers import container_of, holds_config
from eagle3_spec.render import summary
from eagle3_spec.render.details import detail_rows
from eagle3_spec.render.jsonlines import dump_json
from eagle3_spec.render.terminal import safe_line
from eagle3_spec.report.validation import SEVERITIES, Finding, Report
from eagle3_spec.rules.catalog import all_rules
from eagle3_spec.rules.registry import Rule
from eagle3_spec.version import __version__
from eagle3_spec.wording import printable

_ANNOTATION_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_JUNIT_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def render_github(reports: list[Report], root: Path, verbose: bool) -> str:
    """Return workflow commands, which GitHub Actions shows as annotations, and a summary for the log."""
    findings = [(report, finding) for report in reports for finding in report.findings]
    # GitHub shows only the first few annotations of a step, so the errors go first.
    findings.sort(key=lambda pair: SEVERITIES.index(pair[1].severity))
    lines = [
        _workflow_command("error", {"title": "Not checked"}, f"{report.source}: {report.incomplete}")
        for report in reports
        if report.incomplete
    ]
    lines += [_annotation(report, finding, root) for report, finding in findings]
    for report in reports:
        lines.append(safe_line(f"{summary.result_line(report)} ({report.source})"))
        lines += [safe_line(f"  {label:<14} {text}") for label, text in detail_rows(report, verbose)]
    if len(reports) > 1:
        lines.append(safe_line(summary.outcome_of_all(reports)))
    return "\n".join(lines) + "\n"


def step_outputs(reports: list[Report]) -> str:
    """Return the GitHub Action's outputs. Source names are written as JSON, so that each stays on one line."""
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
    location = _repository_location(report, finding, root)
    properties = {"file": location[0].as_posix(), "line": str(location[1])} if location else {}
    text = ("" if location else f"{report.source}: ") + f"{finding.message} {finding.hint}"
    return _workflow_command(_ANNOTATION_LEVELS[finding.severity], properties | {"title": finding.rule}, text)


def _workflow_command(name: str, properties: dict[str, str], text: str) -> str:
    separators = str.maketrans({":": "%3A", ",": "%2C"})
    pairs = (f"{key}={_escape_for_github(value).translate(separators)}" for key, value in properties.items())
    return f"::{name} {','.join(pairs)}::{_escape_for_github(text)}"


def _escape_for_github(text: str) -> str:
    return safe_line(text).replace("%", "%25")


def render_junit(reports: list[Report]) -> str:
    """Return JUnit XML with a test suite for each source, and a test case for each rule."""
    suites = Element("testsuites", name="eagle3-spec")
    suites.extend(map(_junit_suite, reports))
    for element in (suites, *suites):
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in _JUNIT_COUNTS.items()}
    del suites.attrib["skipped"]  # the common schemas allow it on a suite only
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, "us-ascii").decode()}\n'


def _junit_suite(report: Report) -> Element:
    source = safe_line(report.source)
    suite = Element("testsuite", name=source)
    result = safe_line(summary.result_line(report))
    SubElement(SubElement(suite, "properties"), "property", name="result", value=result)
    skips = {skip.rule: skip.reason for skip in report.skipped}
    for rule in dict.fromkeys([*(finding.rule for finding in report.findings), *report.passed, *skips]):
        case = SubElement(suite, "testcase", classname=source, name=rule)
        findings = [finding for finding in report.findings if finding.rule == rule]
        if failures := [finding for finding in findings if finding.fails(report.fail_on)]:
            failure = SubElement(case, "failure", message=safe_line(failures[0].message), type=rule)
            failure.text = _junit_details(findings)
            continue
        if rule in skips:
            SubElement(case, "skipped", message=safe_line(skips[rule]))
        if findings:
            SubElement(case, "system-out").text = _junit_details(findings)
    if report.incomplete:
        case = SubElement(suite, "testcase", classname=source, name=f"depth {report.depth} is reached")
        SubElement(case, "error", message=safe_line(report.incomplete))
    return suite


def _junit_details(findings: list[Finding]) -> str:
    lines = (f"{entry.severity} {summary.file_and_line(entry)}: {entry.message} {entry.hint}" for entry in findings)
    return "\n".join(map(safe_line, lines))


def render_sarif(reports: list[Report], root: Path) -> str:
    driver = {"name": "eagle3-spec", "version": __version__, "rules": list(map(_sarif_rule, all_rules().values()))}
    invocation = {
        "executionSuccessful": not any(report.incomplete for report in reports),
        "toolExecutionNotifications": [entry for report in reports for entry in _sarif_notifications(report)],
    }
    results = [_sarif_result(report, finding, root) for report in reports for finding in report.findings]
    run = {"tool": {"driver": driver}, "invocations": [invocation], "results": results}
    return dump_json({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _sarif_message(text: str) -> dict[str, str]:
    """Escape a message. Even in plain text, SARIF reads [text](target) as a link and {0} as a placeholder."""
    return {"text": printable(text).replace("](", "] (").replace("{", "{{").replace("}", "}}")}


def _sarif_rule(rule: Rule) -> dict[str, Any]:
    what, why, fix = rule.sections
    return {
        "id": rule.slug,
        "shortDescription": _sarif_message(what),
        "fullDescription": _sarif_message(f"{what} {why}"),
        "help": _sarif_message(fix),
        "defaultConfiguration": {"level": rule.severity},
        "properties": {"tags": [rule.family.name]},
    }


def _sarif_notifications(report: Report) -> list[dict[str, Any]]:
    notes = [("note", f"{skip.rule} was not checked: {skip.reason}") for skip in report.skipped]
    notes += [("error", report.incomplete)] if report.incomplete else []
    return [{"level": level, "message": _sarif_message(f"{report.source}: {text}")} for level, text in notes]


def _sarif_result(report: Report, finding: Finding, root: Path) -> dict[str, Any]:
    hub_location = Path(finding.file or "config.json"), finding.line or 1
    path, line = _repository_location(report, finding, root) or hub_location
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix())
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}}
    if finding.tensors:
        names = dict.fromkeys(map(printable, finding.tensors))
        location["logicalLocations"] = [{"name": name, "kind": "member"} for name in names]
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(all_rules()).index(finding.rule),
        "level": finding.severity,
        "message": _sarif_message(f"{finding.message} {finding.hint}"),
        "locations": [location],
        "properties": {"source": printable(report.source)},
    }


def _repository_location(report: Report, finding: Finding, root: Path) -> tuple[Path, int] | None:
    """Return the finding's path and line, or None for a Hub source.

    Weights are seldom in git, so a finding about them points to config.json.
    """
    if report.folder is None:
        return None
    in_weights = finding.file is None or (container_of(finding.file) and not holds_config(finding.file))
    # The config of a training state is outside its folder, so its path starts with "..".
    path = Path(os.path.normpath(Path(report.folder, "config.json" if in_weights else str(finding.file))))
    return path.relative_to(root) if path.is_relative_to(root) else path, finding.line or 1
