"""Pure functions from results to text. Whatever came from a file stays text in every format."""

from eagle3_spec.render.diff import diff_text
from eagle3_spec.render.fix import fix_text
from eagle3_spec.render.inspection import sheets_text
from eagle3_spec.render.probe import probe_text
from eagle3_spec.render.summary import launch_refusal
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import render_text
from eagle3_spec.report.base import plain_text
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.inspection import Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.report.validation import Report

# `str()` of a result is its command's text, as a pipe gets it and without the last line break.
plain_text.register(Report, lambda report: render_text([report], Terminal()).rstrip("\n"))
plain_text.register(Inspection, lambda sheet: sheets_text([sheet], Terminal()).rstrip("\n"))
plain_text.register(Launch, lambda launch: launch.command or launch_refusal(launch))
plain_text.register(FixResult, lambda result: fix_text(result, Terminal()).rstrip("\n"))
plain_text.register(ProbeReport, lambda report: probe_text(report, Terminal()).rstrip("\n"))
plain_text.register(Comparison, lambda comparison: diff_text(comparison, Terminal()).rstrip("\n"))
