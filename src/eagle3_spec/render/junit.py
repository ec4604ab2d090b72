"""JUnit XML: a suite for each source, and a test case for each rule."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from eagle3_spec.render import summary
from eagle3_spec.render.terminal import safe_line
from eagle3_spec.report.validation import Finding, Report

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(reports: list[Report]) -> str:
    suites = Element("testsuites", name="eagle3-spec")
    suites.extend(map(_suite, reports))
    for element in (suites, *suites):
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in _COUNTED.items()}
    del suites.attrib["skipped"]  # the common schemas allow it on a suite only
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, "us-ascii").decode()}\n'


def _suite(report: Report) -> Element:
    source = safe_line(report.source)
    suite = Element("testsuite", name=source)
    result = safe_line(f"{summary.status(report)} {summary.tally(report)}")
    SubElement(SubElement(suite, "properties"), "property", name="result", value=result)
    skips = {skip.rule: skip.reason for skip in report.skipped}
    for rule in dict.fromkeys([*(finding.rule for finding in report.findings), *report.passed, *skips]):
        case = SubElement(suite, "testcase", classname=source, name=rule)
        findings = [finding for finding in report.findings if finding.rule == rule]
        if failures := [finding for finding in findings if finding.fails(report.fail_on)]:
            SubElement(case, "failure", message=safe_line(failures[0].message), type=rule).text = _details(findings)
            continue
        if rule in skips:
            SubElement(case, "skipped", message=safe_line(skips[rule]))
        if findings:
            SubElement(case, "system-out").text = _details(findings)
    if report.incomplete:
        case = SubElement(suite, "testcase", classname=source, name=f"depth {report.depth} is reached")
        SubElement(case, "error", message=safe_line(report.incomplete))
    return suite


def _details(findings: list[Finding]) -> str:
    lines = (f"{item.severity} {summary.path_of(item)}: {item.message} {item.hint}" for item in findings)
    return "\n".join(map(safe_line, lines))
