"""The result of `fix`, as text or Markdown."""

from eagle3_spec.render.markdown import render_markdown
from eagle3_spec.render.markup import escape
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import render_text
from eagle3_spec.report.fix import FixResult


def _title(result: FixResult) -> str:
    return f"{'Wrote' if result.written else 'Would write'} {result.report.source}:"


def _changes(result: FixResult) -> list[str]:
    return result.changes or ["nothing needed changing"]


def fix_text(result: FixResult, terminal: Terminal) -> str:
    lines = [terminal.paint(_title(result), "bold"), *(terminal.row("-", item, 4) for item in _changes(result))]
    return "\n".join([*lines, "", render_text([result.report], terminal)])


def fix_markdown(result: FixResult) -> str:
    items = (f"- {escape(item)}" for item in _changes(result))
    return "\n".join([escape(_title(result)), "", *items, "", render_markdown([result.report])])
