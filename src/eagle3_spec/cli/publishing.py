"""The commands for a trained draft: fix, diff, inspect and profile. validate and probe have modules of their own.

Each function imports its command's code itself, so that one command does not load the others.
"""

import argparse
from pathlib import Path

from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console
from eagle3_spec.errors import EXIT_FAILED, EXIT_PASSED, UsageError
from eagle3_spec.io.locate import locate_all


def add_fix_arguments(parser: argparse.ArgumentParser) -> None:
    from eagle3_spec.commands.fix.overrides import SETTABLE

    shared.add_source(parser)
    parser.add_argument(
        "out",
        metavar="OUT",
        type=Path,
        help="a folder that does not exist yet, or a new .json file if SOURCE is a config",
    )
    shared.add_draft_config(parser)
    shared.add_target(parser)
    shared.add_engines(parser, "an engine that must be able to serve the copy (default: sglang and vllm)")
    shared.add_taps(parser, "the taps that the draft was trained on")
    parser.add_argument(
        "--reorder-fc",
        action="store_true",
        help="fc was trained with the taps in the order given to --taps: move its columns into ascending order",
    )
    shared.add_set(parser, f"change a setting in the copy. KEY is one of {', '.join(SETTABLE)}")
    parser.add_argument(
        "--drop-embedding",
        action="store_true",
        help="remove the draft's embedding table, so that the engines use the target's",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the changes, but write nothing")
    shared.add_ignore(parser)
    shared.add_format(parser)


def run_fix(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.fix import fix_checkpoint
    from eagle3_spec.render.fix import fix_markdown, fix_text

    arguments.settings = dict(arguments.settings)
    with console.progress_bar() as progress:
        result = fix_checkpoint(**shared.as_keywords(arguments), progress=progress)
    console.show(arguments.format, result, fix_text, fix_markdown)
    return EXIT_PASSED


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=f"the earlier draft: {shared.SOURCE_HELP}")
    parser.add_argument("b", metavar="B", help="the later draft")
    shared.add_draft_config(parser)
    shared.add_fail_on(parser, default="error")
    shared.add_format(parser)


def run_diff(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.diff import compare_checkpoints
    from eagle3_spec.render.diff import diff_markdown, diff_text

    with console.progress_bar() as progress:
        comparison = compare_checkpoints(**shared.as_keywords(arguments), progress=progress)
    console.show(arguments.format, comparison, diff_text, diff_markdown)
    return EXIT_PASSED if comparison.ok else EXIT_FAILED


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=shared.SOURCE_HELP)
    shared.add_draft_config(parser)
    shared.add_target(parser)
    shared.add_tp(parser)
    parser.add_argument(
        "--cached-tokens",
        type=shared.positive_number,
        metavar="N",
        help="show the memory on each GPU when the server's KV cache holds N tokens",
    )
    shared.add_format(parser, ("text", "json", "markdown", "card"))
    add = parser.add_argument_group("the model card, with --format card").add_argument
    add("--probe", metavar="FILE", help="show the acceptance in this output of `probe --format json`")
    add("--repo-id", metavar="ORG/NAME", help="the Hub id that the draft will have, for the card's launch commands")
    add("--base-model", metavar="ORG/NAME", help="the target's Hub id, if --target is a local folder")


def run_inspect(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.inspect import check_headers, describe_draft
    from eagle3_spec.render.inspection import sheets_markdown, sheets_text

    if arguments.format == "card":
        return _write_card(arguments)
    if arguments.probe or arguments.repo_id or arguments.base_model:
        raise UsageError("--probe, --repo-id and --base-model apply only to a model card. Add --format card.")
    hide_local_paths = arguments.format == "markdown"  # Markdown gets published, so it must not show local paths
    sheets = [
        describe_draft(
            check_headers(location, arguments.target, arguments.tp), arguments.cached_tokens, hide_local_paths
        )
        for location in locate_all(arguments.sources, draft_config=arguments.draft_config)
    ]
    console.show(arguments.format, sheets, sheets_text, sheets_markdown)
    return EXIT_PASSED


def _write_card(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.card import card_facts
    from eagle3_spec.render.card import card_markdown, card_notices

    options = shared.as_keywords(arguments)
    source, *others = options.pop("sources")
    if others:
        raise UsageError("A model card describes one draft. Give only one SOURCE.")
    facts = card_facts(source, **options)
    console.write_as_utf8(card_markdown(facts))
    for sentence in card_notices(facts):
        console.write_stderr(sentence)
    return EXIT_PASSED


def add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_source(parser)
    shared.add_ignore(parser)
    shared.add_new_file(parser)


def run_profile(arguments: argparse.Namespace) -> int:
    from eagle3_spec.commands.profile import profile_of

    with console.progress_bar() as progress:
        profile = profile_of(arguments.source, progress, arguments.ignore)
    console.write_document(profile, arguments.output)
    if arguments.output:
        console.write_stderr(f"Wrote {arguments.output}. Check later drafts against it with `validate --profile`.")
    return EXIT_PASSED
