"""The rules' own documentation."""

from collections.abc import Iterable
from itertools import groupby

from eagle3_spec.render.jsonlines import dump_json
from eagle3_spec.render.markup import escape
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import SEVERITY_STYLES
from eagle3_spec.rules.registry import Rule
from eagle3_spec.wording import listing

_SECTIONS = ("checks", "why", "mend")


def _also_in(rule: Rule) -> str:
    return f", also selected by {listing(rule.selected_with)}" if rule.selected_with else ""


def rules_json(rules: Iterable[Rule]) -> str:
    def record(rule: Rule) -> dict[str, object]:
        facts = {"rule": rule.slug, "family": rule.family.name, "severity": rule.severity, "depth": rule.depth}
        return {**facts, "also_in": rule.selected_with, **dict(zip(_SECTIONS, rule.sections, strict=True))}

    return "".join(dump_json(record(rule)) for rule in rules)


def rules_markdown(rules: Iterable[Rule]) -> str:
    blocks = []
    for family, members in groupby(rules, lambda rule: rule.family.name):
        blocks.append(f"## {family}")
        for rule in members:
            what, why, mend = rule.sections
            blocks += [f"### {rule.slug}", f"*{rule.severity}, from depth {rule.depth}{_also_in(rule)}.* {what}"]
            blocks.append(f"- **Why:** {why}\n- **Mend:** {mend}")
    return "\n\n".join(blocks) + "\n"


def rules_list(rules: Iterable[Rule], terminal: Terminal) -> str:
    lines = []
    for family, members in groupby(rules, lambda rule: rule.family.name):
        lines.append(terminal.paint(family, "bold"))
        lines += [
            terminal.row(f"{rule.slug:<22}{rule.severity}", rule.sections[0], 33, SEVERITY_STYLES[rule.severity])
            for rule in members
        ]
    return "\n".join(lines) + "\n"


def rules_explained(rules: Iterable[Rule], terminal: Terminal) -> str:
    blocks = []
    for rule in rules:
        facts = f"{rule.severity}; family {rule.family.name}{_also_in(rule)}; from depth {rule.depth}"
        title = f"{terminal.paint(rule.slug, 'bold')} ({facts})"
        rows = (terminal.row(label, text, 10) for label, text in zip(_SECTIONS, rule.sections, strict=True))
        blocks.append("\n".join([title, *rows]))
    return "\n\n".join(blocks) + "\n"


def term_explained(term: str, meaning: str, form: str, terminal: Terminal) -> str:
    if form == "json":
        return dump_json({"term": term, "meaning": meaning})
    if form == "markdown":
        return f"**{term}**: {escape(meaning)}\n"
    return f"{terminal.paint(term, 'bold')}\n{terminal.paragraph(meaning, 2)}\n"
