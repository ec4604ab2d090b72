"""The rules' own documentation."""

from collections.abc import Iterable
from itertools import groupby

from eagle3_spec.render.jsonlines import dump_json
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import SEVERITY_STYLES
from eagle3_spec.rules.registry import Rule


def rules_json(rules: Iterable[Rule]) -> str:
    records = (
        {"rule": rule.slug, "family": rule.family, "severity": rule.severity, "depth": rule.depth}
        | dict(zip(("checks", "why", "mend"), rule.sections, strict=True))
        for rule in rules
    )
    return "".join(map(dump_json, records))


def rules_markdown(rules: Iterable[Rule]) -> str:
    blocks = []
    for family, members in groupby(rules, lambda rule: rule.family):
        blocks.append(f"## {family}")
        for rule in members:
            what, why, mend = rule.sections
            blocks += [f"### {rule.slug}", f"*{rule.severity}, from depth {rule.depth}.* {what}"]
            blocks.append(f"- **Why:** {why}\n- **Mend:** {mend}")
    return "\n\n".join(blocks) + "\n"


def rules_list(rules: Iterable[Rule], terminal: Terminal) -> str:
    lines = []
    for family, members in groupby(rules, lambda rule: rule.family):
        lines.append(terminal.paint(family, "bold"))
        lines += [
            terminal.row(f"{rule.slug:<22}{rule.severity}", rule.sections[0], 33, SEVERITY_STYLES[rule.severity])
            for rule in members
        ]
    return "\n".join(lines) + "\n"


def rules_explained(rules: Iterable[Rule], terminal: Terminal) -> str:
    blocks = []
    for rule in rules:
        title = f"{terminal.paint(rule.slug, 'bold')} ({rule.severity}; family {rule.family}; from depth {rule.depth})"
        rows = (
            terminal.row(label, text, 10) for label, text in zip(("checks", "why", "mend"), rule.sections, strict=True)
        )
        blocks.append("\n".join([title, *rows]))
    return "\n\n".join(blocks) + "\n"
