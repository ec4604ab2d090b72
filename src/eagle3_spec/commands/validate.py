"""The `validate` command: check a draft, and report what is wrong with it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import get_args

from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_choice, check_device, check_positive
from eagle3_spec.commands.inmemory import ConfigLike, HasDict, locate_draft
from eagle3_spec.commands.serving import Subject, with_command
from eagle3_spec.engines import engine_keys
from eagle3_spec.errors import SourceError
from eagle3_spec.io.locate import CONFIG, SourceLike, unchanged
from eagle3_spec.io.sources.base import Progress, Source, no_progress
from eagle3_spec.report.validation import DEPTHS, Contract, Depth, FailOn, Report
from eagle3_spec.rules.catalog import all_rules
from eagle3_spec.rules.context import ForwardResult, Options
from eagle3_spec.rules.profiles import load_profile
from eagle3_spec.rules.runner import check
from eagle3_spec.rules.selection import ignored_rules, rule_names
from eagle3_spec.spec.tensors.match import Layout


def validate_checkpoint(
    source: SourceLike | ConfigLike | None = None,
    *,
    weights: object = None,
    draft_config: SourceLike | None = None,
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
    """Check an EAGLE-3 draft's config and weights, and predict whether each engine serves it as it was trained.

    An invalid draft does not raise an exception. Read `ok` on the report, or call its `raise_for_errors()`.

    Args:
        source: The draft: a checkpoint folder, a weights file in one, a SpecForge training state, a GGUF file, a config
            file or a Hub repository (`hf://org/name[/subfolder][@revision]`). It can also be the config itself, as a
            mapping or as an object with a `to_dict()` method.
        weights: A torch module or a state dict, on any device, to check instead of the weights files. Nothing is
            written or changed. The name prefixes that wrappers such as DDP and `torch.compile` add are ignored.
        draft_config: For a SpecForge training state, the config file that the run was started with. The default is
            the config.json in the checkpoint's folder, or else in the run's folder.
        depth: How much to check. `config` reads only the config, `structure` adds the tensor names, shapes and
            vocabulary maps, `values` adds every weight, and `forward` adds a forward pass in torch. The default is
            `values` for a local checkpoint, `structure` for the Hub and `config` for a config without weights.
        device: Where the forward pass runs: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. If you name a GPU, the default
            depth becomes `forward`.
        profile: A profile that the draft must match: the name of a built-in one, or the path of your own.
        expect_parameters: The exact number of parameters that the draft must have, including the vocabulary maps.
        target: The model that the draft was trained for: a folder, a config file or a Hub repository. If it is given,
            the draft passes only if at least one engine serves it as it was trained. The report's `passed_for` lists
            those engines.
        engines: The engines that must all serve the draft for it to pass, such as `sglang`, `vllm@0.26.0` or
            `vllm@installed`.
        tp: The tensor-parallel size. The draft must be able to split over this many GPUs.
        command: The shell command that you serve with. The draft passes only if that command's engine serves it with
            that command's flags. `source`, `target` and `tp` default to the values in the command. The command is
            only parsed, and never run.
        contract: The schema version that the config must meet. `v1` requires a plain one-layer Llama draft.
        select: Count only the findings of these rules or families.
        ignore: Do not count these rules or families, either in the findings or in the engines' verdicts. To record a
            reason for each in the report, pass a dictionary from name to reason.
        fail_on: The lowest severity that makes `ok` false: `error` or `warning`.
        progress: A function that is called during long tasks, as `progress(task_name, done, total)`.

    Returns:
        The report. `ok` says whether the draft passed, `findings` lists each problem with a hint on how to fix it, and
            `engines` has each engine's verdict.

    Raises:
        UsageError: An argument is invalid, or the source does not exist.
        CannotCheckError: No rule failed, but a check could not be completed, for example because the Hub could not be
            reached. The exception's `report` says what was and was not checked.
    """
    check_choice("depth", depth, (None, *DEPTHS))
    check_choice("contract", contract, (None, *get_args(Contract)))
    check_choice("fail_on", fail_on, get_args(FailOn))
    check_device(device)
    check_positive("expect_parameters", expect_parameters)
    check_positive("tp", tp)

    # A config in memory gets a dummy path. Without one, `with_command` would use the draft that the command names.
    config, path = (source, CONFIG) if isinstance(source, Mapping | HasDict) else (None, source)
    subject = Subject(path, target, engine_keys(engines), tp)
    selected = rule_names(select, "select")
    if command is not None:
        subject = with_command(subject, command, config)
    if subject.source is None:
        needed = "its folder, or a command that names it" if weights is None else "its config as the first argument"
        raise SourceError(f"No draft was given. Give {needed}.")

    ignored = ignored_rules(ignore)
    # An argument such as `target` also selects the rule or family that checks it, unless the rule's family is ignored.
    argument_for: dict[str, object] = {
        "target": subject.target,
        "tensor-parallel": subject.tp,
        "engine-verdict": subject.engines,
        "profile-mismatch": profile,
        "parameter-count": expect_parameters or profile,
        "contract-version": contract,
        "serving-command": command,
    }
    rules = all_rules() if ignored else {}
    in_ignored_family = {name for name, rule in rules.items() if rule.family.name in ignored}
    selected_by_flags = tuple(name for name, value in argument_for.items() if value and name not in in_ignored_family)

    loaded_profile = None if profile is None else load_profile(profile)
    if depth is None and str(device) not in ("auto", "cpu"):  # only the forward pass uses a GPU
        depth = "forward"
    may_download = depth in ("values", "forward")
    location = locate_draft(subject.source if config is None else config, weights, may_download, draft_config)
    options = Options(
        depth=depth or location.default_depth,
        target=None if subject.target is None else open_target(subject.target),
        engines=subject.engines,
        tp=subject.tp,
        command=subject.command,
        contract=contract,
        profile=loaded_profile,
        expect_parameters=expect_parameters,
        select=selected,
        selected_by_flags=selected_by_flags,
        ignore=ignored,
        fail_on=fail_on,
        run_forward=partial(_run_forward, device),
        progress=progress or no_progress,
    )
    result = check(location, options)
    if config is not None:  # line numbers mean nothing for a config that is not a file
        findings = [finding.model_copy(update={"line": None}) for finding in result.report.findings]
        result.report = result.report.model_copy(update={"findings": findings})
    elif weights is None and any(recorded.fixable for recorded in result.found):  # `fix` works only on files
        from eagle3_spec.commands.fix.advice import with_fix_advice  # not imported for a valid draft

        with unchanged(location):
            result.report = with_fix_advice(result)
    result.raise_if_undecided()
    return result.report


def _run_forward(device: str, source: Source, layout: Layout) -> ForwardResult:
    """Run the forward pass. torch is imported only if the validation gets this far."""
    from eagle3_spec.runtime.device import choose_device
    from eagle3_spec.runtime.forward import run_forward

    return run_forward(source, layout, choose_device(device))
