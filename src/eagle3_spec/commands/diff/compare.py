"""Open two drafts, run each part of the comparison, and assemble the result."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.diff.damage import Pair, damage_findings
from eagle3_spec.commands.diff.settings import setting_changes, setting_findings
from eagle3_spec.commands.diff.tensors import Matrix, matrices_of, tensor_changes, tensor_distances
from eagle3_spec.commands.diff.vocabulary import compare_vocabularies, map_changes
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location, SourceLike, locate_all, unchanged
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.validation import SEVERITIES, FailOn, Finding
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.diff import NEW_ERROR, NOTHING_LEARNT
from eagle3_spec.rules.families.training import FAMILY as TRAINING_FAMILY
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.tensors.table import HEAD, MAPS
from eagle3_spec.wording import clip, listing, names_are, printable

# A tensor whose relative change is below this has not been trained.
_NEGLIGIBLE_CHANGE = 1e-5


def compare(
    source_a: SourceLike, source_b: SourceLike, draft_config: SourceLike | None, fail_on: FailOn, progress: Progress
) -> Comparison:
    location_a, location_b = locate_all([source_a, source_b], may_download=True, draft_config=draft_config)
    with unchanged(location_a, location_b):
        try:
            return _compare(_open(location_a), _open(location_b), fail_on, progress)
        except FileFault as fault:  # such as a disk error while the weights are read
            raise CannotCheckError(printable(f"{fault.message} {fault.hint}")) from None


def _open(location: Location) -> CheckResult:
    """Validate a draft's config and headers. Errors are allowed, as long as the config and all tensors can be read."""
    result = check(location, Options(location.header_depth, report_verdicts=False))
    draft = result.draft
    is_intact = location.is_config_only or (
        draft.complete_layout and all(map(draft.is_intact, draft.stored_tensors.values()))
    )
    # With the wrong config, the comparison would describe settings that the training state does not have.
    if any(error.family is TRAINING_FAMILY for error in result.draft_errors):
        result.report.raise_for_errors()
    if draft.parameters is None or not is_intact:
        errors = (f"{error.finding.message} {error.finding.hint}" for error in result.draft_errors)
        cause = draft.unsupported or next(errors, result.report.incomplete)
        raise CannotCheckError(printable(f"{location.label} cannot be compared. {cause}"), result.report)
    return result


def _compare(result_a: CheckResult, result_b: CheckResult, fail_on: FailOn, progress: Progress) -> Comparison:
    a = result_a.draft
    b = result_b.draft
    if a.algorithm.spec_class is not b.algorithm.spec_class:
        kinds = f"{a.location.label} is {a.algorithm.a_draft}, and {b.location.label} is {b.algorithm.a_draft}"
        raise CannotCheckError(printable(f"{kinds}. diff cannot compare them. Use `eagle3-spec inspect A B` instead."))
    has_weights = not (a.location.is_config_only or b.location.is_config_only)
    pair = _measure_weights(a, b, progress) if has_weights else Pair(a, b)
    settings = setting_changes(a.from_weights, b.from_weights)

    findings = list(pair.vocabularies.stale_head_findings()) if pair.vocabularies else []
    findings += setting_findings(a.from_weights, b.from_weights, settings, same_weights=pair.is_conversion)
    if has_weights:
        findings += damage_findings(pair)
        reported_tensors = {name for finding in findings if finding.severity == "error" for name in finding.tensors}
        findings += _new_errors(result_a, result_b, pair, reported_tensors, progress)
        # If there is an error, B is a damaged copy of A and not a later checkpoint of the same run.
        if not settings and not any(finding.severity == "error" for finding in findings):
            findings += _nothing_learnt(pair)

    has_same_tensors = all(
        change.status == "same" or _is_redundant_map(name, pair) for name, change in pair.changes.items()
    )
    return Comparison(
        a=a.location.label,
        b=b.location.label,
        same=not settings and has_same_tensors,
        ok=not any(finding.fails(fail_on) for finding in findings),
        fail_on=fail_on,
        config=settings,
        tensors=pair.changes,
        vocabulary=pair.vocabulary_change,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        not_compared=list(_not_compared(pair)),
    )


def _measure_weights(a: Checkpoint, b: Checkpoint, progress: Progress) -> Pair:
    """Read all the weights of both drafts, and measure how each tensor and the vocabulary have changed."""
    matrices_a = _readable_matrices(a)
    matrices_b = _readable_matrices(b)
    distances = tensor_distances(matrices_a, matrices_b, progress)
    changes = tensor_changes(matrices_a, matrices_b, distances) | map_changes(a, b)
    vocabularies = compare_vocabularies(a, b, matrices_a.get(HEAD), matrices_b.get(HEAD))
    return Pair(a, b, matrices_a, matrices_b, distances, changes, vocabularies)


def _readable_matrices(draft: Checkpoint) -> dict[str, Matrix]:
    """Return the draft's weights, after checking that each has a supported dtype and that its file is available."""
    matrices = matrices_of(draft)
    for name, matrix in matrices.items():
        if not matrix.is_readable:
            message = (
                f"{draft.location.label} stores {clip(name)} as {matrix.tensor.type_name}, which diff cannot read. "
                "Convert the draft to another dtype, and compare that copy."
            )
            raise CannotCheckError(printable(message))
        draft.source.path(matrix.tensor.file)  # download a Hub file once here, and not later in each thread
    return matrices


def _new_errors(
    result_a: CheckResult, result_b: CheckResult, pair: Pair, reported_tensors: set[str], progress: Progress
) -> Iterator[Finding]:
    """Yield the errors that `validate` finds only in B, except those about tensors that `diff` has already reported."""
    # Checking the values is slow, so check B's only if they have changed, and A's only if B's have an error.
    options = Options("values", report_verdicts=False, progress=progress)
    if any(change.status in ("changed", "only_b") for change in pair.changes.values()):
        result_b = check(pair.b.location, options)
        result_b.raise_if_undecided()
    if any(error.depth == "values" for error in result_b.draft_errors):
        result_a = check(pair.a.location, options)

    errors_in_a = {key for error in result_a.draft_errors for key in _error_keys(result_a.draft, error.finding)}
    for error in result_b.draft_errors:
        finding = error.finding
        keys = _error_keys(result_b.draft, finding)
        is_reported = {tensor for _, tensor in keys} <= reported_tensors
        if not keys <= errors_in_a and not is_reported:
            message = f"B fails the rule {finding.rule}, but A does not. {finding.message}"
            yield finding.model_copy(update={"rule": NEW_ERROR.slug, "message": message})


def _error_keys(draft: Checkpoint, finding: Finding) -> set[tuple[str, str]]:
    """Return (rule name, canonical tensor name) for each tensor of a finding, to match errors between the drafts."""
    canonical_names = draft.parsed.trainer_format.tensor_names if draft.has_config else {}
    return {
        (finding.rule, canonical_names.get(name) or draft.algorithm.names.split(name).canonical)
        for name in finding.tensors or [""]
    }


def _nothing_learnt(pair: Pair) -> Iterator[Finding]:
    """Yield a finding if B looks like a later checkpoint of A's training run, but no weight has changed."""
    changes = [change.relative_change for change in pair.weight_changes.values()]
    is_unchanged = bool(changes) and all(change is not None and change < _NEGLIGIBLE_CHANGE for change in changes)
    if is_unchanged and _could_be_later_checkpoint(pair):
        yield NOTHING_LEARNT.finding(
            "B has the same weights as A. If B is a later checkpoint of the same run, training changed nothing.",
            NOTHING_LEARNT.fix,
        )


def _could_be_later_checkpoint(pair: Pair) -> bool:
    """Return whether B is a separate checkpoint that is saved in exactly the same way as A.

    A trainer saves every checkpoint in the same format. A conversion changes the format, and should keep the weights.
    """

    def saved_format(draft: Checkpoint) -> object:
        tensors = {tensor.name: (tensor.dtype, tensor.shape, tensor.file) for tensor in draft.stored_tensors.values()}
        return tensors, draft.from_weights.trainer_format, draft.from_weights.ids, set(draft.parsed.data)

    a = pair.a.location
    b = pair.b.location
    is_same_checkpoint = a.label == b.label or (a.folder and a.folder == b.folder)
    has_same_maps = all(change.status == "same" for name, change in pair.changes.items() if name in MAPS)
    return saved_format(pair.a) == saved_format(pair.b) and has_same_maps and not is_same_checkpoint


def _is_redundant_map(name: str, pair: Pair) -> bool:
    """Return whether this is an optional map that only one draft stores, while both drafts propose the same tokens."""
    has_same_tokens = pair.vocabulary_change is not None and not pair.vocabulary_change.has_changed
    is_optional = name == "t2d" or (name == "d2t" and not pair.b.from_weights.has_reduced_vocab)
    return has_same_tokens and is_optional and pair.changes[name].status in ("only_a", "only_b")


def _not_compared(pair: Pair) -> Iterator[str]:
    drafts = {"A": pair.a, "B": pair.b}
    if config_only := [side for side, draft in drafts.items() if draft.location.is_config_only]:
        yield f"The weights were not compared, because only a config file was given for {listing(config_only)}."
    if pair.changes and pair.vocabulary_change is None:
        yield "The vocabularies were not compared, because one of the drafts has no usable vocabulary map (d2t)."
    for side, draft in drafts.items():
        if keys := sorted(draft.parsed.invalid_keys):
            yield f"In {side}'s config, {names_are(keys)} invalid, so the default value was compared instead."
