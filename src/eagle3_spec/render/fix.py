"""The result of `fix`, as text or Markdown."""

from eagle3_spec.render.markdown import render_markdown, without_paths
from eagle3_spec.render.markup import escape
from eagle3_spec.render.summary import report_names
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import render_text
from eagle3_spec.report.fix import FixResult


def _title(result: FixResult, name: str) -> str:
    return f"{'Wrote' if result.written else 'Would write'} {name}:"


def _changes(result: FixResult) -> list[str]:
    return result.changes or ["nothing needed changing"]


def fix_text(result: FixResult, terminal: Terminal) -> str:
    lines = [
        terminal.paint(_title(result, result.report.source), "bold"),
        *(terminal.row("-", item, 4) for item in _changes(result)),
    ]
    return "\n".join([*lines, "", render_text([result.report], terminal)])


def fix_markdown(result: FixResult) -> str:
    items = (f"- {without_paths(item, [])}" for item in _changes(result))
    return "\n".join(
        [escape(_title(result, report_names([result.report])[0])), "", *items, "", render_markdown([result.report])]
    )
