"""eagle3-spec rules, explain and schema"""

import argparse

from eagle3_spec.cli import console, status
from eagle3_spec.cli.arguments import AddCommand, add_format
from eagle3_spec.render.rules import rules_explained, rules_json, rules_list, rules_markdown
from eagle3_spec.rules.families import RULES
from eagle3_spec.rules.selection import rule_names
from eagle3_spec.spec import schemas


def register(add_command: AddCommand) -> None:
    add_format(add_command("rules", "List the rules.", _show_rules))
    explain = add_command("explain", "Say what a rule checks, why it matters, and how to mend it.", _show_rules)
    explain.add_argument("rule", metavar="RULE", help="a rule's slug, or a family")
    add_format(explain)
    schema = add_command("schema", "Print a JSON Schema.", _show_schema)
    schema.add_argument("name", metavar="NAME", help=", ".join(schemas.MODELS))


def _show_rules(arguments: argparse.Namespace) -> int:
    names = rule_names(getattr(arguments, "rule", ""), "explain")
    rules = [rule for rule in RULES.values() if not names or rule.slug in names or rule.family.name in names]
    if arguments.format == "text":
        console.write((rules_explained if names else rules_list)(rules, console.terminal()))
    else:
        console.write((rules_json if arguments.format == "json" else rules_markdown)(rules))
    return status.PASSED


def _show_schema(arguments: argparse.Namespace) -> int:
    console.write(schemas.schema_text(arguments.name))
    return status.PASSED
