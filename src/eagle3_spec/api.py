"""From a source to a report."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import get_args

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.engines import engine_keys
from eagle3_spec.engines.base import Issue
from eagle3_spec.engines.launch import Launch, plan_launch
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.io.source import Progress, Source, no_progress
from eagle3_spec.profiles import load_profile
from eagle3_spec.report import DEPTHS, Contract, Depth, FailOn, Report, reaches
from eagle3_spec.rules import Options, Selection, run_rules
from eagle3_spec.rules.run import ForwardResult, Run
from eagle3_spec.rules.runner import complete
from eagle3_spec.rules.selection import VERDICTS_APART, rule_names
from eagle3_spec.spec.layout import Layout
from eagle3_spec.target import Target, open_target
from eagle3_spec.wording import printable

_DEVICE = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")


def validate_checkpoint(
    source: SourceLike,
    *,
    depth: Depth | None = None,
    device: str = "auto",
    profile: SourceLike | None = None,
    expect_parameters: int | None = None,
    target: SourceLike | None = None,
    engines: Iterable[str] = (),
    tp: int | None = None,
    contract: Contract | None = None,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    fail_on: FailOn = "error",
    progress: Progress | None = None,
) -> Report:
    """Check an EAGLE-3 draft. A bad checkpoint gets a report, not an exception.

    Args:
        source: A folder, a weights file in one, a lone config, or a Hub repository (`hf://org/name[@revision]`).
        depth: `config`, `structure`, `values` or `forward`. The default is `values` for a folder,
            `structure` for the Hub and `config` for a lone config.
        device: Where the forward pass runs: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. Naming a GPU makes
            `forward` the default depth.
        profile: The name of a built-in profile, or the path of your own.
        expect_parameters: The total that the draft must have, vocabulary maps included.
        target: The model that the draft is for: a folder, a Hub repository or a lone config.
        engines: Engines whose verdicts gate the run, such as `sglang` or `vllm@0.11.0`.
        tp: The tensor-parallel size that the draft must split over.
        contract: `v1` to demand a classic draft.
        select: Count only these rules or families.
        ignore: Do not count these rules or families. A dictionary gives a reason for each.
        fail_on: The lowest severity that makes the report fail.
        progress: Called during long work with the task's name, the work done and the work in all.

    Raises:
        UsageError: An argument is wrong, or the source does not exist.
        CannotCheckError: Nothing failed, but a check could not be carried out. Its `report` says what was
            and was not checked.
    """
    _check_choice("depth", depth, (None, *DEPTHS))
    _check_choice("contract", contract, (None, *get_args(Contract)))
    _check_choice("fail_on", fail_on, get_args(FailOn))
    check_device(device)
    if expect_parameters is not None and (type(expect_parameters) is not int or expect_parameters < 1):
        raise UsageError(f"The expected parameter count must be a positive integer, not {expect_parameters!r}.")
    if tp is not None and (type(tp) is not int or tp < 1):
        raise UsageError(f"The tensor-parallel size must be a positive integer, not {tp!r}.")
    named = engine_keys(engines)
    reasons = ignore if isinstance(ignore, Mapping) else {}
    ignored = {name: str(reasons.get(name, "")) for name in rule_names(ignore, "ignore")}
    selected = rule_names(select, "select")
    asked: dict[str, object] = {
        "profile-mismatch": profile,
        "parameter-count": expect_parameters or profile,
        "contract-version": contract,
    }
    asked |= {"tensor-parallel": tp, "engine-verdict": named}
    # An option that asks for a check selects it.
    selection = Selection(selected and (*selected, *(slug for slug, given in asked.items() if given)), ignored, fail_on)
    loaded_profile = None if profile is None else load_profile(profile)
    if depth is None and str(device) not in ("auto", "cpu"):  # to name a GPU is to ask for it to be used
        depth = "forward"
    location = locate(source, may_download=depth in ("values", "forward"))
    depth = depth or location.default_depth
    options = Options(
        depth=depth,
        contract=contract,
        profile=loaded_profile,
        expect_parameters=expect_parameters,
        run_forward=partial(_run_forward, device),
        progress=progress or no_progress,
        target=None if target is None else open_target(target),
        engines=named,
        tp=tp,
    )
    report = run_rules(Checkpoint(location, reaches(depth, "structure")), options, selection)
    _raise_if_undecided(report)
    return report


def plan_launches(
    checkpoint: Checkpoint, target: Target, keys: list[str], tp: int | None = None, depth: Depth = "structure"
) -> dict[str, Launch]:
    """For each engine, its command or the reasons why there is none. A draft with an error has none."""
    run = Run(
        checkpoint, Options(depth if checkpoint.with_weights else "config", target=target, engines=tuple(keys), tp=tp)
    )
    report = complete(run, VERDICTS_APART)
    _raise_if_undecided(report)
    errors = [Issue("fails", finding.message.removesuffix(".")) for finding in report.failures]
    judgements = {key: replace(run.judgements[key], lasting=errors) if errors else run.judgements[key] for key in keys}
    return {key: plan_launch(judgement, None if errors else run.case, tp) for key, judgement in judgements.items()}


def _raise_if_undecided(report: Report) -> None:
    if report.incomplete and not report.failures:
        raise CannotCheckError(printable(report.incomplete), report)


def check_device(device: str) -> None:
    if not _DEVICE.fullmatch(str(device)):
        raise UsageError(f"There is no device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")


def _check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def _run_forward(device: str, source: Source, layout: Layout) -> ForwardResult:
    from eagle3_spec.runtime.check import run_forward
    from eagle3_spec.runtime.device import choose_device

    return run_forward(source, layout, choose_device(device))
