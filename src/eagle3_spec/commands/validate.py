"""`validate`: check a draft, and report what is wrong with it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import get_args

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_choice, check_device, check_positive
from eagle3_spec.commands.inmemory import ConfigLike, HasDict, locate_draft, without_lines
from eagle3_spec.commands.serving import Subject, with_command
from eagle3_spec.engines import engine_keys
from eagle3_spec.errors import SourceError
from eagle3_spec.io.changes import unchanged
from eagle3_spec.io.locate import CONFIG, SourceLike
from eagle3_spec.io.sources.base import Progress, Source, no_progress
from eagle3_spec.report.validation import DEPTHS, Contract, Depth, FailOn, Report
from eagle3_spec.rules.catalog import RULES
from eagle3_spec.rules.context import ForwardResult, Options
from eagle3_spec.rules.profiles import load_profile
from eagle3_spec.rules.runner import check
from eagle3_spec.rules.selection import ignored_rules, rule_names
from eagle3_spec.spec.tensors.match import Layout


def validate_checkpoint(
    source: SourceLike | ConfigLike | None = None,
    *,
    weights: object = None,
    depth: Depth | None = None,
    device: str = "auto",
    profile: SourceLike | None = None,
    expect_parameters: int | None = None,
    target: SourceLike | None = None,
    engines: Iterable[str] = (),
    tp: int | None = None,
    command: str | None = None,
    contract: Contract | None = None,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    fail_on: FailOn = "error",
    progress: Progress | None = None,
) -> Report:
    """Check an EAGLE-3 draft. A bad checkpoint gets a report, not an exception.

    Args:
        source: A folder, a weights file in one, a GGUF, a lone config, or a Hub repository
            (`hf://org/name[/subfolder][@revision]`). Or the config itself: a mapping, or an object with `to_dict()`.
        weights: A torch module or a state dict, on any device, to check in place of the weights files. Nothing is
            written or changed. The prefixes of wrappers such as DDP and `torch.compile` are ignored.
        depth: `config`, `structure`, `values` or `forward`. The default is `values` for a folder,
            `structure` for the Hub and `config` for a lone config.
        device: Where the forward pass runs: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. Naming a GPU makes
            `forward` the default depth.
        profile: The name of a built-in profile, or the path of your own.
        expect_parameters: The total that the draft must have, vocabulary maps included.
        target: The model that the draft is for: a folder, a Hub repository or a config file. With it, the draft
            passes only if an engine serves it as it was trained. The report's `passed_for` names those engines.
        engines: Engines whose verdicts gate the run, such as `sglang`, `vllm@0.26.0` or `vllm@installed`.
        tp: The tensor-parallel size that the draft must split over.
        command: Your own serving command. Its engine is judged under its flags, and gates the run.
            `source`, `target` and `tp` default to those in it. Nothing in it is run.
        contract: `v1` to demand a classic draft.
        select: Count only these rules or families.
        ignore: Do not count these rules or families, in the findings or in the verdicts. A dictionary gives a reason
            for each.
        fail_on: The lowest severity that makes the report fail.
        progress: Called during long work with the task's name, the work done and the total work.

    Raises:
        UsageError: An argument is wrong, or the source does not exist.
        CannotCheckError: Nothing failed, but a check could not be carried out. Its `report` says what was
            and was not checked.
    """
    check_choice("depth", depth, (None, *DEPTHS))
    check_choice("contract", contract, (None, *get_args(Contract)))
    check_choice("fail_on", fail_on, get_args(FailOn))
    check_device(device)
    check_positive("expect_parameters", expect_parameters)
    check_positive("tp", tp)
    # With a name in its place, a config in memory outranks the draft that a command names.
    config, path = (source, CONFIG) if isinstance(source, Mapping | HasDict) else (None, source)
    subject, selected = Subject(path, target, engine_keys(engines), tp), rule_names(select, "select")
    subject = subject if command is None else with_command(subject, command, config)
    source, target, named, tp = subject.source, subject.target, subject.engines, subject.tp
    if source is None:
        what = "its folder, or a command that names it" if weights is None else "its config as the first argument"
        raise SourceError(f"No draft was given. Give {what}.")
    ignored = ignored_rules(ignore)
    if selected:  # an option that asks for a check selects it
        asked: dict[str, object] = {"target": target, "tensor-parallel": tp, "engine-verdict": named}
        asked |= {"profile-mismatch": profile, "parameter-count": expect_parameters or profile}
        asked |= {"contract-version": contract, "serving-command": command}
        in_ignored_family = {slug for slug, rule in RULES.items() if rule.family.name in ignored}
        selected += tuple(name for name, given in asked.items() if given and name not in in_ignored_family)
    loaded_profile = None if profile is None else load_profile(profile)
    if depth is None and str(device) not in ("auto", "cpu"):  # naming a GPU asks for it to be used
        depth = "forward"
    location = locate_draft(source if config is None else config, weights, may_download=depth in ("values", "forward"))
    options = Options(
        depth=depth or location.default_depth,
        target=None if target is None else open_target(target),
        engines=named,
        tp=tp,
        command=subject.command,
        contract=contract,
        profile=loaded_profile,
        expect_parameters=expect_parameters,
        select=selected,
        ignore=ignored,
        fail_on=fail_on,
        run_forward=partial(_run_forward, device),
        progress=progress or no_progress,
    )
    checked = check(location, options)
    if config is not None:
        checked.report = without_lines(checked.report)
    elif weights is None and any(item.fixable for item in checked.found):  # fix works on files
        from eagle3_spec.commands.fix.advice import with_fix_advice  # a sound draft needs none of fix

        with unchanged(location):
            checked.report = with_fix_advice(checked)
    checked.raise_if_undecided()
    return checked.report


def _run_forward(device: str, source: Source, layout: Layout) -> ForwardResult:
    from eagle3_spec.runtime.device import choose_device
    from eagle3_spec.runtime.forward import run_forward

    return run_forward(source, layout, choose_device(device))
