"""`inspect --format card`: collect the facts for a draft's model card."""

from hashlib import sha256

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.model_names import HubOrigin, hub_origin, is_hub_id, matches_target
from eagle3_spec.checkpoint.target import Target
from eagle3_spec.commands.inspect import check_headers, describe_draft
from eagle3_spec.commands.launch import ModelArgument, plan_launch
from eagle3_spec.commands.probe_reports import read_probe_reports, report_for_path, weights_id
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.verdicts import CheckInputs, serving_releases
from eagle3_spec.errors import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.io.faults import SNIFF_BYTES, FileFault, check_placeholder
from eagle3_spec.io.locate import Location, SourceLike, locate, unchanged
from eagle3_spec.io.sources.hubname import parse_hub_name
from eagle3_spec.render.card import CardFacts, EngineFacts, card_markdown
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.rules.runner import CheckResult
from eagle3_spec.texts.tokenizer import tokenizer_file
from eagle3_spec.wording import clip, listing, printable, show

_MAX_TOKENIZER_BYTES = 256 * 2**20


def model_card(
    source: SourceLike,
    target: SourceLike | None = None,
    *,
    probe: SourceLike | ProbeReport | None = None,
    repo_id: str | None = None,
    base_model: str | None = None,
    tp: int | None = None,
    cached_tokens: int | None = None,
    draft_config: SourceLike | None = None,
) -> str:
    """Write a draft's model card, which is the README.md of its Hub repository. The card contains no local path.

    It has the Hub's front matter, the target's revision and tokenizer hash, the taps, the engine releases that serve
    the draft with their commands, the vocabulary, the measured acceptance and the spec sheet. Like
    `inspect_checkpoint`, this function does not check the weights' values.

    Args:
        source: The draft: a checkpoint folder, a weights file in one, a GGUF file, a config file or a Hub repository.
        target: The model that the draft was trained for. Without it, the card has no launch commands.
        probe: The draft's acceptance: a probe's report, or a file with the output of `probe --format json`. From a
            ranking, the report that was measured on these weights is used.
        repo_id: The Hub id under which the draft will be published, for the launch commands.
        base_model: The target's Hub id, if `target` is a local folder.
        tp: The tensor-parallel size, which is used for the launch commands and for the memory on each GPU.
        cached_tokens: The number of tokens in the server's KV cache, which is used for the memory on each GPU.
        draft_config: For a SpecForge training state, the config file that the run was started with.

    Returns:
        The text of README.md.

    Raises:
        UsageError: An argument is invalid, the draft or the target does not exist, or `probe` measured another draft.
        InvalidCheckpointError: The draft has an error.
        CannotCheckError: The draft could not be read, or is an unsupported variant.
    """
    return card_markdown(card_facts(source, target, probe, repo_id, base_model, tp, cached_tokens, draft_config))


def card_facts(
    source: SourceLike,
    target: SourceLike | None,
    probe: SourceLike | ProbeReport | None,
    repo_id: str | None,
    base_model: str | None,
    tp: int | None,
    cached_tokens: int | None,
    draft_config: SourceLike | None,
) -> CardFacts:
    for name, value in (("--repo-id", repo_id), ("--base-model", base_model)):
        if value is not None and not is_hub_id(value):
            raise UsageError(f"{name} must be a Hub id such as org/name, not {clip(repr(value))}.")
    location = locate(source, draft_config=draft_config)
    result = check_headers(location, target, tp)
    _require_publishable(result)
    draft = result.draft
    origin = hub_origin(draft.target_files) if draft.target_files else None
    base_model = _base_model(origin, base_model)
    hub = location.hub
    repo_id = repo_id or (hub.repo if hub and not hub.file else None)
    with unchanged(location):
        return CardFacts(
            sheet=describe_draft(result, cached_tokens, hide_local_paths=True),
            algorithm=draft.algorithm.name,
            algorithm_title=draft.algorithm.title,
            repo_id=repo_id,
            base_model=base_model,
            target=draft.target,
            is_other_base_model=bool(
                base_model and draft.target_files and matches_target(base_model, draft.target_files) is False
            ),
            is_training_state=location.is_training_state,
            target_commit=origin.commit if origin else None,
            tokenizer=_tokenizer_hash(draft.target_files) if draft.target_files else None,
            taps_ambiguity=draft.from_weights.taps_ambiguity,
            engines=[_engine_facts(result, key, repo_id, base_model) for key in result.options.engines],
            probe=None if probe is None else _probe_report(probe, draft),
        )


def _base_model(origin: HubOrigin | None, requested: str | None) -> str | None:
    """Return the target's Hub id. The name in a speculators config is not used, because it may be a relative path."""
    if origin and requested and requested.lower() != origin.repo.lower():
        raise UsageError(f"--base-model is {requested}, but --target is {origin.repo}. Remove --base-model.")
    return origin.repo if origin else requested


def _require_publishable(result: CheckResult) -> None:
    """Refuse a draft with an error, and a --tp with which the card would have no command for vLLM or SGLang."""
    errors = result.draft_errors
    problem = "the draft has an error"
    if not errors and all(
        result.engine_results[key].blocking_issues for key in DEFAULT_ENGINES if key in result.engine_results
    ):
        errors = [error for error in result.errors if error.engine_topic == "split"]
        problem = "of --tp"
    if errors:
        finding = errors[0].finding
        message = f"No card was written, because {problem}. {finding.message} {finding.hint}"
        raise InvalidCheckpointError(printable(message), result.report)


def _tokenizer_hash(target: Target) -> tuple[str, str] | None:
    """Return the name and the SHA-256 of the file that defines the target's tokenizer."""
    source = target.location.source
    name = None if target.location.is_one_file else tokenizer_file(target.location)
    if name is None:
        return None
    try:
        if source.size(name) > _MAX_TOKENIZER_BYTES:
            raise CannotCheckError(f"The target's {name} is too large to be a tokenizer. Check --target.")
        content = source.read(name, 0, source.size(name))
        check_placeholder(name, content[:SNIFF_BYTES])
    except FileFault as fault:
        raise CannotCheckError(
            printable(f"The target's tokenizer cannot be read: {fault.message} {fault.hint}")
        ) from None
    return name, sha256(content).hexdigest()


def _engine_facts(result: CheckResult, key: str, repo_id: str | None, base_model: str | None) -> EngineFacts:
    engine = engine_for(key, result.draft.algorithm)
    inputs = CheckInputs(result.draft, result.rule_issues, False, Flags(tp=result.options.tp))
    releases = serving_releases(engine, inputs)
    assert result.draft.target_files is not None
    draft_argument = _named_on_hub(result.draft.location, repo_id)
    target_argument = _named_on_hub(result.draft.target_files.location, base_model)
    launch = plan_launch(result, key, True, draft_argument, target_argument)
    if engine.native_container and launch.command and (draft_argument or target_argument):
        download = "These commands read local files. Download the models, and replace their Hub ids with the folders."
        other_notes = [note for note in launch.notes if not note.startswith(download.partition(".")[0])]
        launch = launch.model_copy(update={"notes": [*other_notes, download]})
    return EngineFacts(launch, engine.known_versions(), releases)


def _named_on_hub(location: Location, repo_id: str | None) -> ModelArgument | None:
    """Return the Hub id for a command. For a GGUF, or a model that was read from that Hub id, return None."""
    is_named_already = location.hub is not None and location.hub.repo == repo_id
    return ModelArgument(repo_id) if repo_id and not (is_named_already or location.config_container) else None


def _probe_report(probe: SourceLike | ProbeReport, draft: Checkpoint) -> ProbeReport:
    """Return the report that belongs to this draft. A card must never show the figures of another checkpoint."""
    reports = [probe] if isinstance(probe, ProbeReport) else read_probe_reports(probe)
    if draft.has_layout and all(report.weights_id for report in reports):
        own_id = weights_id(draft)
        report = next((report for report in reports if report.weights_id == own_id), None)
        if report is None:
            measured = listing(report.source for report in reports)
            problem = f"--probe has the figures of {measured}, whose weights differ from this draft's."
            raise UsageError(printable(f"{problem} Run `eagle3-spec probe` on this draft."))
    else:
        report = report_for_path(reports, draft.location.label)
    _check_same_setup(report, draft)
    return report


def _check_same_setup(report: ProbeReport, draft: Checkpoint) -> None:
    """Refuse a report that was measured with other settings or another target."""
    spec = draft.from_weights
    own = {"taps": sorted(spec.taps or ()), "rope_theta": spec.rope.theta}
    own |= {row.name: getattr(spec, row.name) for row in spec.field_settings()}
    measured = dict(report.settings) | ({"taps": sorted(report.taps)} if report.taps and spec.taps else {})
    for name, value in measured.items():
        if own.get(name, value) != value:
            problem = f"--probe was measured with {name} {show(value)}, but this draft has {show(own[name])}."
            raise UsageError(f"{problem} Run `eagle3-spec probe` on this draft.")
    if draft.target_files and hub_origin(draft.target_files) and report.target.startswith("hf://"):
        measured_on = parse_hub_name(report.target)
        if measured_on and not matches_target(measured_on.repo, draft.target_files):
            raise UsageError(f"--probe was measured with the target {measured_on.repo}. Give that model as --target.")
