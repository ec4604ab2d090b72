"""The command probe, which measures one draft, several drafts, or a running server."""

import argparse
import inspect
import os
from collections.abc import Callable
from typing import Any

from eagle3_spec.cli import arguments as shared
from eagle3_spec.cli import console
from eagle3_spec.cli.runs import checkpoints_in
from eagle3_spec.commands.probe import DTYPES, MAX_STEPS, probe_checkpoint, rank_checkpoints
from eagle3_spec.commands.probe.prompts import ANSWER_TOKENS
from eagle3_spec.commands.probe.server import probe_server
from eagle3_spec.commands.probe.server.client import KEY_VARIABLE
from eagle3_spec.errors import EXIT_COULD_NOT_CHECK, EXIT_FAILED, EXIT_PASSED, UsageError
from eagle3_spec.render.jsonlines import render_json
from eagle3_spec.render.probe import probe_markdown, probe_text
from eagle3_spec.render.ranking import ranking_markdown, ranking_text
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.wording import listing


def add_probe_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help=f"{shared.WEIGHTS_HELP}. Give several drafts or a training run's folder to rank them",
    )
    shared.add_draft_config(parser)
    add("--target", metavar="SOURCE", help="the target's folder or Hub repository. It is required without --server")
    add(
        "--engine",
        metavar="NAME",
        help="measure the draft as this engine would load it (default: with the settings in config.json)",
    )
    add(
        "--min-accept-length",
        type=float,
        metavar="X",
        help="fail if the accept length is below X. A draft that predicts almost nothing always fails",
    )
    shared.add_format(parser)
    _add_prompt_arguments(parser.add_argument_group("the prompts"))
    _add_local_arguments(parser.add_argument_group("running the draft on this machine"))
    add = parser.add_argument_group("measuring a running server").add_argument
    add(
        "--server",
        metavar="URL",
        help=f"send the prompts to this vLLM or SGLang server. If it needs an API key, set {KEY_VARIABLE}",
    )
    add(
        "--temperature", type=float, metavar="T", help="the server's sampling temperature (default: 0, which is greedy)"
    )


def _add_prompt_arguments(group: shared.ParserOrGroup) -> None:
    add = group.add_argument
    add(
        "--prompts",
        metavar="FILE",
        help="one prompt per line, or ShareGPT, OpenAI chat logs or MT-Bench in JSON (default: a built-in set)",
    )
    add(
        "--max-new-tokens",
        type=shared.positive_number,
        metavar="N",
        help="the longest answer to generate or to score. A smaller max_tokens in a record also applies (default: the "
        f"record's max_tokens, or else {ANSWER_TOKENS}, and no limit for a logged answer)",
    )
    add("--regenerate", action="store_true", help="let the target answer each prompt, even if the file has an answer")
    add("--sample", type=shared.positive_number, metavar="N", help="use N records, chosen at random from the file")


def _add_local_arguments(group: shared.ParserOrGroup) -> None:
    add = group.add_argument
    add(
        "--hidden-states",
        metavar="DIR",
        help="use the hidden states that SpecForge or vLLM saved in this folder, instead of running the target",
    )
    add(
        "--captured-taps",
        type=shared.tap_list,
        metavar="A,B,C",
        help=f"the taps that those files contain, in the files' order. {shared.TAPS_HELP}",
    )
    add(
        "--steps",
        type=shared.positive_number,
        metavar="N",
        help=f"the number of tokens to draft in each round, up to {MAX_STEPS} (default: 3, or a whole block)",
    )
    add("--diagnose", action="store_true", help="also try other taps and RoPE bases, to find those used in training")
    add("--device", metavar="DEV", help=shared.DEVICE_HELP)
    add("--dtype", choices=DTYPES, help="the dtype to compute in (default: float32 on a CPU, otherwise the stored one)")
    add("--trust-remote-code", action="store_true", help="let transformers run the Python code in the target's folder")
    shared.add_ignore(group)


def run_probe(arguments: argparse.Namespace) -> int:
    # Only the flags that were given are passed on, so that each function can reject the flags that it cannot use.
    keywords = shared.as_keywords(arguments).items()
    options = {name: value for name, value in keywords if value is not None and value is not False and value != []}
    sources = options.pop("sources", [])
    if "server" in options:
        if sources:
            raise UsageError(
                "--server measures the draft that the server has loaded. Remove SOURCE, or remove --server."
            )
        options.pop("regenerate", None)  # a server always writes its own answers
        subject = options.pop("server")
        _reject_flags(options, probe_server, "--server cannot be combined with {}. The server's own settings apply.")
        probe: Callable[..., Any] = probe_server
    else:
        if not sources or "target" not in options:
            raise UsageError("Give a draft and its --target, or give --server with the URL of a running server.")
        _reject_flags(options, probe_checkpoint, "{} needs --server. On this machine, the probe uses greedy decoding.")
        checkpoints = [checkpoint for source in sources for checkpoint in checkpoints_in(source)]
        if len(checkpoints) > 1:
            return _rank(sources, options, arguments.format)
        subject = checkpoints[0]
        probe = probe_checkpoint
    with console.progress_bar() as progress:
        report = probe(subject, **options, progress=progress)
    console.show(arguments.format, report, probe_text, probe_markdown)
    _write_github_outputs([report], lambda: probe_markdown(report))
    return EXIT_PASSED if report.ok else EXIT_FAILED


def _write_github_outputs(reports: list[ProbeReport], render_markdown: Callable[[], str]) -> None:
    """If the GitHub Action runs the probe, set its output and add the report to the job's summary."""
    if reports and os.environ.get(console.STEP_OUTPUTS):
        lowest = min(report.accept_length for report in reports)
        console.append_to(console.STEP_OUTPUTS, lambda: f"accept-length={lowest:.3f}")
        console.append_to(console.STEP_SUMMARY, render_markdown)


def _reject_flags(options: dict[str, Any], function: Callable[..., Any], message: str) -> None:
    if unknown := [name for name in options if name not in inspect.signature(function).parameters]:
        raise UsageError(message.format(listing(f"--{name.replace('_', '-')}" for name in unknown)))


def _rank(sources: list[str], options: dict[str, Any], output_format: str) -> int:
    if "diagnose" in options:
        raise UsageError(
            "--diagnose works on one draft at a time. Rank the drafts first, and then diagnose one of them."
        )
    with console.progress_bar() as progress:
        ranking = rank_checkpoints(sources, **options, progress=progress)
    if output_format == "json":
        console.write(render_json(ranking.reports))
        for draft in ranking.unmeasured:
            console.write_stderr(f"{draft.source} was not measured. {draft.reason}")
    else:
        console.show(output_format, ranking, ranking_text, ranking_markdown)
    _write_github_outputs(ranking.reports, lambda: ranking_markdown(ranking))
    if any(draft.broken for draft in ranking.unmeasured) or not all(report.ok for report in ranking.reports):
        return EXIT_FAILED
    return EXIT_PASSED if ranking.ok else EXIT_COULD_NOT_CHECK
