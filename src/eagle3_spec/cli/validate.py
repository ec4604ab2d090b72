"""eagle3-spec validate"""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console, output, status
from eagle3_spec.cli.settings import Settings, find_settings, read_settings, unread_settings
from eagle3_spec.commands.serving import Subject, with_command
from eagle3_spec.commands.validate import validate_checkpoint
from eagle3_spec.errors import CannotCheckError, SourceError, UsageError
from eagle3_spec.io.locate import is_config_only, local_checkpoint
from eagle3_spec.io.runs import read_run_folder
from eagle3_spec.io.sources.hubname import without_credentials
from eagle3_spec.report.validation import DEPTHS, Contract, Report
from eagle3_spec.rules.selection import rule_names
from eagle3_spec.spec.schemas import PROFILES
from eagle3_spec.wording import listing

_PASSED_ON = ("depth", "device", "profile", "expect_parameters", "contract", "target", "engines", "tp", "command")


def register(add_command: shared.AddCommand) -> None:
    parser = add_command("validate", "Check drafts against the contract.", run)
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help=f"a run folder with checkpoints in it, {shared.SOURCE_HELP}")
    add("--depth", choices=DEPTHS, help="default: values for a folder, structure for the Hub, config for a config")
    add("--device", default="auto", metavar="DEV", help=f"{shared.DEVICE_HELP}; a GPU implies depth forward")
    add("--profile", metavar="NAME|FILE", help="pin the values of one model, such as kimi-k2-instruct")
    add("--expect-parameters", type=shared.whole_number, metavar="N", help="the total, vocabulary maps included")
    add("--contract", choices=get_args(Contract), help="v1 demands a classic draft")
    shared.add_target(parser)
    shared.add_engines(parser, "fail unless this engine serves the draft as intended")
    shared.add_tp(parser)
    add("--command", metavar="LINE", help="check your own serving command; SOURCE and --target default to those in it")
    add("--select", action="append", default=[], metavar="R", help="count only these rules or families")
    shared.add_ignore(parser)
    shared.add_fail_on(parser, default=None)
    add("--settings", type=Path, metavar="FILE", help="read [tool.eagle3-spec] from this file, not from pyproject.toml")
    shared.add_format(parser, output.FORMATS)
    add(
        "--quiet",
        action="store_true",
        help="in text, print only errors, warnings and why a check could not be completed",
    )
    add("--output", type=Path, metavar="FILE", help="write that format to a file, and show the text")


def run(arguments: argparse.Namespace) -> int:
    given = arguments.sources or [_draft_of(arguments)]
    sources = [checkpoint for source in given for checkpoint in _checkpoints_in(source)]
    checkpoints = [path for source in sources if (path := local_checkpoint(source))]
    runs = [path for source in given if source not in sources and (path := local_checkpoint(source))]
    settings = (
        read_settings(arguments.settings) if arguments.settings else find_settings(Path.cwd(), [*checkpoints, *runs])
    )
    for path in unread_settings([*checkpoints, *runs], settings):
        fact = f"The settings in {path} were not read, because a checkpoint may not choose its own checks."
        console.write_stderr(f"{fact} If they are yours, name that file with --settings.")
    options = _options(arguments, settings)
    if arguments.output:
        output.check_output(arguments.output, [*checkpoints, *_other_inputs(sources[0], options, settings)])
    reports, usage_error = [], False
    for source in sources:
        try:
            with console.progress_bar() as progress:
                # A lone config has only one depth. The flag insists on another, but the setting does not.
                is_capped = options["depth"] and not arguments.depth and is_config_only(source)
                own = options | {"depth": "config"} if is_capped else options
                reports.append(validate_checkpoint(source, progress=progress, **own))
        except (CannotCheckError, SourceError) as error:
            # One bad source must not cost the others their reports.
            console.write_stderr(str(error))
            usage_error |= isinstance(error, SourceError)
            unread = Report(
                source=without_credentials(source), ok=False, depth=options["depth"] or "config", incomplete=str(error)
            )
            reports.append(error.report or unread)
    output.set_step_outputs(reports)
    if not usage_error or len(reports) > 1 or arguments.output:
        try:
            output.emit(reports, arguments.format, arguments.output, arguments.quiet)
        except CannotCheckError as error:
            console.write_stderr(str(error))
            return status.of_reports(reports) or status.COULD_NOT_CHECK
    return status.USAGE_ERROR if usage_error else status.of_reports(reports)


def _checkpoints_in(source: str) -> list[str]:
    run_folder = read_run_folder(source)
    if skipped := run_folder.skipped:
        fact = f"In {source}, {listing(skipped, len(skipped))} did not look like a draft's checkpoint"
        console.write_stderr(f"{fact}, and was skipped. To check one, give it as SOURCE.")
    return run_folder.checkpoints or [source]


def _draft_of(arguments: argparse.Namespace) -> str:
    if arguments.command is None:
        raise UsageError("Give a SOURCE to validate, or a --command that names one.")
    return str(with_command(Subject(None, arguments.target, (), arguments.tp), arguments.command).source)


def _other_inputs(source: str, options: dict[str, Any], settings: Settings) -> list[Path]:
    """The target, which a command may name, the profile and the file of settings."""
    subject = Subject(source, options["target"], (), options["tp"])
    with suppress(CannotCheckError):  # the report gives the reason
        subject = with_command(subject, options["command"]) if options["command"] else subject
    target = subject.target
    profile = None if options["profile"] in (None, *PROFILES) else Path(options["profile"]).resolve()
    return [path for path in (local_checkpoint(str(target)) if target else None, profile, settings.file) if path]


def _options(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """A flag replaces its setting, but --ignore adds to it."""
    implied = ["target", "engines", "tp"] if arguments.command else []
    implied += ["depth"] if arguments.device not in ("auto", "cpu") else []
    given = {name: getattr(arguments, name) for name in _PASSED_ON}
    given |= {
        name: value for name, value in settings.defaults.items() if given[name] in (None, []) and name not in implied
    }
    select, ignore = rule_names(arguments.select, "--select"), rule_names(arguments.ignore, "--ignore")
    still_ignored = {name: reason for name, reason in settings.ignore.items() if name not in select}
    return given | {
        "select": select or settings.select,
        "ignore": dict.fromkeys(ignore, "") | still_ignored,
        "fail_on": arguments.fail_on or settings.fail_on,
    }
