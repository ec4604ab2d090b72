"""The command validate."""

import argparse
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console, output
from eagle3_spec.cli.runs import checkpoints_in
from eagle3_spec.cli.settings import Settings, find_settings_file, read_settings, unread_settings_files
from eagle3_spec.commands.serving import Subject, with_command
from eagle3_spec.commands.validate import validate_checkpoint
from eagle3_spec.errors import (
    EXIT_COULD_NOT_CHECK,
    EXIT_FAILED,
    EXIT_PASSED,
    EXIT_USAGE_ERROR,
    CannotCheckError,
    SourceError,
    UsageError,
)
from eagle3_spec.io.locate import is_config_only, local_checkpoint, locate
from eagle3_spec.io.sources.hubname import without_credentials
from eagle3_spec.io.training_states import given_config
from eagle3_spec.report.validation import DEPTHS, Contract, Depth, Report
from eagle3_spec.rules.selection import rule_names
from eagle3_spec.spec.schemas import PROFILES

# These flags have the names of parameters of `validate_checkpoint`.
_FORWARDED_FLAGS = ("depth", "device", "profile", "expect_parameters", "contract", "target", "engines", "tp", "command")


def add_validate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="*", metavar="SOURCE", help=f"{shared.SOURCE_HELP}, and so does the folder of a training run"
    )
    shared.add_draft_config(parser)
    _add_serving_arguments(parser)
    checks = parser.add_argument_group("what to check")
    add = checks.add_argument
    add(
        "--depth",
        choices=DEPTHS,
        help="config checks config.json, structure adds the tensors' names and shapes, values reads every weight, and "
        "forward runs the draft in torch (default: values for a folder, structure for a Hub repository)",
    )
    add("--device", default="auto", metavar="DEV", help=f"{shared.DEVICE_HELP}. Naming a GPU implies --depth forward")
    add("--profile", metavar="NAME|FILE", help="require the config values of a profile, such as kimi-k2-instruct")
    add(
        "--expect-parameters",
        type=shared.whole_number,
        metavar="N",
        help="require this parameter count, which includes the vocabulary maps d2t and t2d",
    )
    add(
        "--contract",
        choices=get_args(Contract),
        help="require this version of the config schema. v1 allows only a plain one-layer Llama draft, as older "
        "engines do. v2 also allows extra norms, more layers and MLA",
    )
    add(
        "--select",
        action="append",
        default=[],
        metavar="RULE",
        help="count only these rules or rule families (`eagle3-spec rules` lists them)",
    )
    shared.add_ignore(checks)
    shared.add_fail_on(checks, default=None)
    add("--settings", type=Path, metavar="FILE", help="read [tool.eagle3-spec] from this file, not from pyproject.toml")
    _add_output_arguments(parser)


def _add_serving_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how the draft will be served")
    shared.add_target(group)
    shared.add_engines(group, "fail unless this engine serves the draft as it was trained")
    shared.add_tp(group)
    group.add_argument(
        "--command",
        metavar="LINE",
        help="check your own serving command, without running it. SOURCE and --target default to the models in it",
    )


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    shared.add_format(group, output.FORMATS)
    group.add_argument(
        "--output", type=Path, metavar="FILE", help="write the chosen format to this file, and still print the text"
    )
    detail = group.add_mutually_exclusive_group()
    detail.add_argument("--quiet", action="store_true", help="print nothing for a draft that passes without warnings")
    detail.add_argument("--verbose", action="store_true", help="also print the statistics and every skipped rule")


def run_validate(arguments: argparse.Namespace) -> int:
    given = arguments.sources or [_draft_in_command(arguments)]
    sources = [checkpoint for source in given for checkpoint in checkpoints_in(source)]
    checkpoints = [path for source in sources if (path := local_checkpoint(source))]
    run_folders = [path for source in given if source not in sources and (path := local_checkpoint(source))]
    settings_file = _settings_file(arguments, [*checkpoints, *run_folders])
    options = _options(arguments, read_settings(settings_file) if settings_file else None)
    draft_configs = _draft_configs(sources, arguments.draft_config)
    if arguments.output:
        output.check_output(arguments.output, [*checkpoints, *_other_inputs(sources[0], options, settings_file)])
    reports = []
    has_usage_error = False
    for source in sources:
        try:
            reports.append(_validate(source, options | {"draft_config": draft_configs.get(source)}, arguments))
        except (CannotCheckError, SourceError) as error:  # the other sources are still checked
            console.write_stderr(str(error))
            has_usage_error |= isinstance(error, SourceError)
            depth: Depth = options["depth"] or "config"
            empty_report = Report(source=without_credentials(source), ok=False, depth=depth, incomplete=str(error))
            reports.append(error.report or empty_report)
    output.set_step_outputs(reports)
    # If the only source does not exist, the error message says everything, and no report is printed.
    if not has_usage_error or len(reports) > 1 or arguments.output:
        try:
            output.write_reports(reports, arguments)
        except CannotCheckError as error:
            console.write_stderr(str(error))
            return _exit_status(reports) or EXIT_COULD_NOT_CHECK
    return EXIT_USAGE_ERROR if has_usage_error else _exit_status(reports)


def _draft_configs(sources: list[str], draft_config: str | None) -> dict[str, str]:
    """Return --draft-config for each source that is a training state. A run's folder may have exports too."""
    if draft_config is None:
        return {}
    given_config(draft_config)  # report a missing file once, and not for each checkpoint
    states = []
    for source in sources:
        with suppress(SourceError, CannotCheckError):
            locate(source, draft_config=draft_config)
            states.append(source)
    # If no source is a training state, validating each of them reports that the flag does not apply.
    return dict.fromkeys(states or sources, draft_config)


def _validate(source: str, options: dict[str, Any], arguments: argparse.Namespace) -> Report:
    # The depth in the settings file must not fail a source that is only a config. An explicit --depth still applies.
    if options["depth"] and not arguments.depth and is_config_only(source):
        options = options | {"depth": "config"}
    with console.progress_bar() as progress:
        return validate_checkpoint(source, progress=progress, **options)


def _exit_status(reports: list[Report]) -> int:
    if any(report.failures for report in reports):
        return EXIT_FAILED
    return EXIT_PASSED if all(report.ok for report in reports) else EXIT_COULD_NOT_CHECK


def _draft_in_command(arguments: argparse.Namespace) -> str:
    if arguments.command is None:
        raise UsageError("Give a SOURCE to validate, or a --command that names one.")
    return str(with_command(Subject(None, arguments.target, (), arguments.tp), arguments.command).source)


def _settings_file(arguments: argparse.Namespace, checkpoints: list[Path]) -> Path | None:
    in_use = arguments.settings.absolute() if arguments.settings else find_settings_file(Path.cwd(), checkpoints)
    for path in unread_settings_files(checkpoints, in_use):
        fact = f"The settings in {path} were not read, because a checkpoint must not choose its own checks."
        console.write_stderr(f"{fact} If they are yours, name that file with --settings.")
    if in_use and not (arguments.settings or arguments.quiet):
        console.write_stderr(f"Using the settings in {os.path.relpath(in_use)}.")
    return in_use


def _other_inputs(source: str, options: dict[str, Any], settings_file: Path | None) -> list[Path]:
    """Return the paths of the target, the profile and the settings, which --output must not overwrite."""
    subject = Subject(source, options["target"], (), options["tp"])
    if options["command"]:
        with suppress(CannotCheckError):  # the report will give the reason
            subject = with_command(subject, options["command"])
    target = local_checkpoint(str(subject.target)) if subject.target else None
    profile = None if options["profile"] in (None, *PROFILES) else Path(options["profile"]).resolve()
    return [path for path in (target, profile, settings_file) if path]


def _options(arguments: argparse.Namespace, settings: Settings | None) -> dict[str, Any]:
    """Return the arguments for `validate_checkpoint`. A flag replaces its setting, but --ignore adds to it."""
    defaults = dict(settings or {})
    if arguments.command:  # the serving command names these itself
        defaults |= {"target": None, "engines": (), "tp": None}
    if arguments.device not in ("auto", "cpu"):  # naming a GPU implies --depth forward
        defaults["depth"] = None
    options = {name: getattr(arguments, name) for name in _FORWARDED_FLAGS}
    options |= {name: defaults[name] for name in options.keys() & defaults.keys() if options[name] in (None, [])}
    selected = rule_names(arguments.select, "--select")
    ignored = dict.fromkeys(rule_names(arguments.ignore, "--ignore"), "")
    ignored |= {name: reason for name, reason in defaults.get("ignore", {}).items() if name not in selected}
    return options | {
        "select": selected or defaults.get("select", ()),
        "ignore": ignored,
        "fail_on": arguments.fail_on or defaults.get("fail_on", "error"),
    }
