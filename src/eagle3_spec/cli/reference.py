"""eagle3-spec rules and explain"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import AddCommand, add_format
from eagle3_spec.errors import UsageError
from eagle3_spec.render.rules import rules_explained, rules_json, rules_list, rules_markdown, term_explained
from eagle3_spec.rules.catalog import RULES
from eagle3_spec.rules.selection import rule_names
from eagle3_spec.spec.glossary import DIFF_FINDINGS, TERMS, look_up
from eagle3_spec.wording import listing, suggestion


def register(add_command: AddCommand) -> None:
    add_format(add_command("rules", "List the rules.", _show_rules))
    explain = add_command("explain", "Say what a rule checks and how to mend it, or what a word means.", _explain)
    explain.add_argument("rule", metavar="RULE", help="a rule's slug, a family, or a word of the glossary")
    add_format(explain)


def _explain(arguments: argparse.Namespace) -> int:
    """A word such as target is also a family. In text, it then gets both answers."""
    word, form = arguments.rule, arguments.format
    entry, is_family = look_up(word), any(rule.family.name == word for rule in RULES.values())
    if entry and (form == "text" or not is_family):
        console.write(term_explained(*entry, form, console.terminal()) + "\n" * is_family)
        if not is_family:
            return status.PASSED
    try:
        return _show_rules(arguments)
    except UsageError as error:
        close = "" if "Did you mean" in str(error) else suggestion(word, [*TERMS, *DIFF_FINDINGS])
        raise UsageError(f"{error}{close} The glossary has {listing(TERMS, len(TERMS))}.") from None


def _show_rules(arguments: argparse.Namespace) -> int:
    names = rule_names(getattr(arguments, "rule", ""), "explain")
    rules = [rule for rule in RULES.values() if not names or rule.slug in names or rule.family.name in names]
    if arguments.format == "text":
        console.write((rules_explained if names else rules_list)(rules, console.terminal()))
    else:
        console.write((rules_json if arguments.format == "json" else rules_markdown)(rules))
    return status.PASSED
