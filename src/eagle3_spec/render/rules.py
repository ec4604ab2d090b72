"""The documentation of the rules and terms, as `rules` and `explain` print it."""

from collections.abc import Iterable
from itertools import groupby

from eagle3_spec.render.jsonlines import dump_json
from eagle3_spec.render.markup import escape
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import SEVERITY_STYLES
from eagle3_spec.rules.catalog import all_rules
from eagle3_spec.rules.diff import DIFF_RULES
from eagle3_spec.rules.registry import Rule
from eagle3_spec.wording import listing

DOCUMENTED_RULES = [*all_rules().values(), *DIFF_RULES.values()]


def _first_sentence(rule: Rule) -> str:
    first, period, _ = rule.sections[0].partition(". ")
    return first + period.strip()


def rules_list(rules: Iterable[Rule], terminal: Terminal) -> str:
    lines = []
    for family, members in groupby(rules, lambda rule: rule.family.name):
        lines.append(terminal.paint(family, "bold"))
        for rule in members:
            label = f"{rule.slug:<23}{rule.severity}"
            lines.append(terminal.row(label, _first_sentence(rule), 34, SEVERITY_STYLES[rule.severity]))
    return "\n".join(lines) + "\n"


def rules_explained(rules: Iterable[Rule], output_format: str, terminal: Terminal) -> str:
    if output_format == "json":
        return "".join(map(_rule_json, rules))
    if output_format == "markdown":
        return rules_markdown(rules)
    return "\n".join(_rule_text(rule, terminal) for rule in rules)


def _severity_and_depth(rule: Rule) -> str:
    if rule.slug in DIFF_RULES:
        return f"{rule.severity}, reported by `diff`"
    selection = f", also selected with {listing(rule.other_families)}" if rule.other_families else ""
    return f"{rule.severity}, runs from depth {rule.depth}{selection}"


def _rule_json(rule: Rule) -> str:
    checks, why, fix = rule.sections
    facts = {"rule": rule.slug, "family": rule.family.name, "severity": rule.severity, "depth": rule.depth}
    return dump_json({**facts, "also_in": rule.other_families, "checks": checks, "why": why, "mend": fix})


def _rule_text(rule: Rule, terminal: Terminal) -> str:
    checks, why, fix = rule.sections
    title = f"{terminal.paint(rule.slug, 'bold')} (family {rule.family.name}, {_severity_and_depth(rule)})"
    lines = [title, terminal.paragraph(checks, 2), terminal.row("why:", why, 8), terminal.row("help:", fix, 8, "green")]
    return "\n".join(lines) + "\n"


def rules_markdown(rules: Iterable[Rule]) -> str:
    blocks = []
    for family, members in groupby(rules, lambda rule: rule.family.name):
        blocks.append(f"## {family}")
        for rule in members:
            checks, why, fix = rule.sections
            summary = f"*{_severity_and_depth(rule)}.* {checks}"
            blocks += [f"### {rule.slug}", summary, f"- **Why:** {why}\n- **Fix:** {fix}"]
    return "\n\n".join(blocks) + "\n"


def term_explained(term: str, meaning: str, output_format: str, terminal: Terminal) -> str:
    if output_format == "json":
        return dump_json({"term": term, "meaning": meaning})
    if output_format == "markdown":
        return f"**{term}**: {escape(meaning)}\n"
    return f"{terminal.paint(term, 'bold')}\n{terminal.paragraph(meaning, 2)}\n"
