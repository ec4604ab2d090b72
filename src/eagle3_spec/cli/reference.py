"""The reference commands: explain, rules and schema. `schema` must start without importing pydantic."""

import argparse

from eagle3_spec.cli import console
from eagle3_spec.cli.catalog import COMMANDS
from eagle3_spec.errors import EXIT_PASSED, UsageError
from eagle3_spec.spec import schemas
from eagle3_spec.wording import clip, suggestion


def add_schema_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=f"one of {', '.join(schemas.NAMES)}")


def run_schema(arguments: argparse.Namespace) -> int:
    console.write(schemas.schema_text(arguments.name))
    return EXIT_PASSED


def add_rules_arguments(parser: argparse.ArgumentParser) -> None:
    from eagle3_spec.cli.arguments import add_format

    add_format(parser)


def run_rules(arguments: argparse.Namespace) -> int:
    from eagle3_spec.render import rules as render

    if arguments.format == "text":
        console.write(render.rules_list(render.DOCUMENTED_RULES, console.terminal()))
    else:
        console.write(render.rules_explained(render.DOCUMENTED_RULES, arguments.format, console.terminal()))
    return EXIT_PASSED


def add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a rule, a rule family, a term from a report, a config key, a tensor name or a command"
    parser.add_argument("rule", metavar="NAME", help=text)
    parser.add_argument(
        "more", nargs="*", default=[], metavar="WORD", help="the other words of a term, as in: accept length"
    )
    add_rules_arguments(parser)


def run_explain(arguments: argparse.Namespace) -> int:
    from eagle3_spec.render import glossary
    from eagle3_spec.render import rules as render

    query = " ".join([arguments.rule, *arguments.more])
    names = {name.strip() for name in query.split(",")}
    rules = [rule for rule in render.DOCUMENTED_RULES if {rule.slug, rule.family.name} & names]
    entries = glossary.all_entries() | {
        name: f"{command.summary} `eagle3-spec {name} --help` lists its options." for name, command in COMMANDS.items()
    }
    entries["glossary"] = f"The terms that `explain` knows: {', '.join(glossary.terms())}."
    # `look_up` ignores punctuation, so it would mistake the rule model-type for the config key model_type.
    is_only_a_rule = any(rule.slug == query for rule in rules) and query not in entries
    entry = None if is_only_a_rule else glossary.look_up(query, entries)
    if not rules and not entry:
        # People also paste a finding's heading, such as "error[tied-head]", or write a rule's name with spaces.
        key = glossary.normalised(query.rstrip("]").rpartition("[")[2])
        rules = [rule for rule in render.DOCUMENTED_RULES if glossary.normalised(rule.slug) == key]
    if not rules and not entry:
        known = [*entries, *(rule.slug for rule in render.DOCUMENTED_RULES)]
        close = suggestion(query.lower(), known, min_similarity=0.8)
        advice = "`eagle3-spec rules` lists the rules, and `eagle3-spec explain glossary` lists the terms."
        raise UsageError(f"There is no rule or term {clip(query)!r}.{close} {advice}")
    # A word such as "target" is both a term and a family. The text shows both, and other formats only the rules.
    blocks = []
    if entry and (arguments.format == "text" or not rules):
        blocks.append(render.term_explained(*entry, arguments.format, console.terminal()))
    if rules:
        blocks.append(render.rules_explained(rules, arguments.format, console.terminal()))
    console.write("\n".join(blocks))
    return EXIT_PASSED
