"""Open two drafts, and put their comparison together."""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.diff.damage import UNRELATED, Weights, damage_findings
from eagle3_spec.commands.diff.findings import Pair, head_findings, new_errors, setting_findings, weight_findings
from eagle3_spec.commands.diff.matrices import Matrix, matrices_of
from eagle3_spec.commands.diff.settings import setting_changes
from eagle3_spec.commands.diff.tensors import tensor_changes, tensor_distances
from eagle3_spec.commands.diff.vocabulary import Vocabularies, map_change, meant_tokens
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.changes import unchanged
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location, SourceLike, locate
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.report.diff import Comparison, TensorChange, VocabularyChange
from eagle3_spec.report.validation import SEVERITIES, FailOn
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.tensors.table import HEAD, MAPS
from eagle3_spec.wording import are, clip, printable


def compare(one: SourceLike, other: SourceLike, fail_on: FailOn, progress: Progress) -> Comparison:
    locations = [locate(source, may_download=True) for source in (one, other)]
    with unchanged(*locations):
        try:
            return _compare(locations, fail_on, progress)
        except FileFault as fault:  # such as a disk's error
            raise CannotCheckError(printable(f"{fault.message} {fault.hint}")) from None


def _compare(locations: list[Location], fail_on: FailOn, progress: Progress) -> Comparison:
    checked = [_open(location) for location in locations]
    a, b = (item.draft for item in checked)
    lone = any(location.is_config_only for location in locations)
    weights = Weights({}, {}, {}) if lone else _measure(a, b, progress)
    tensors, vocabularies = ({}, None) if lone else _compare_weights(a, b, weights)
    vocabulary = vocabularies.change() if vocabularies else None
    findings = list(head_findings(len(vocabularies.reassigned), vocabularies.staleness())) if vocabularies else []
    settings = setting_changes(a.from_weights, b.from_weights)
    pair = Pair(a, b, {change.setting: change for change in settings}, tensors, _head_follows_map(vocabulary))
    findings += [*setting_findings(pair), *weight_findings(pair)]
    if not lone:
        findings += damage_findings(pair, weights)
        reported = {name for finding in findings if finding.severity == "error" for name in finding.tensors}
        findings += new_errors(*_with_values_checked(checked, pair, progress), reported)
    if any(finding.severity == "error" for finding in findings):  # B is then a damaged copy, not a later step
        findings = [finding for finding in findings if finding.rule != "diff-nothing-learnt"]
    differing = [
        name for name, item in tensors.items() if item.status != "same" and not _is_spare(name, pair, vocabulary)
    ]
    return Comparison(
        a=a.location.label,
        b=b.location.label,
        same=not settings and not differing,
        ok=not any(finding.fails(fail_on) for finding in findings),
        fail_on=fail_on,
        config=settings,
        tensors=tensors,
        vocabulary=vocabulary,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        not_compared=list(_gaps({"A": a, "B": b}, bool(tensors) and vocabulary is None)),
    )


def _head_follows_map(change: VocabularyChange | None) -> bool:
    """Whether the map changed, and each kept token still has a row that resembles its row in A."""
    if change is None or not (change.moved or change.added or change.removed):
        return False
    return change.head_change is None or change.head_change < UNRELATED


def _with_values_checked(checked: list[CheckResult], pair: Pair, progress: Progress) -> tuple[CheckResult, CheckResult]:
    """Validate B's values if any have changed, and A's too if that finds an error."""
    a, b = checked
    options = Options("values", report_verdicts=False, progress=progress)
    if any(item.status in ("changed", "only_b") for item in pair.tensors.values()):
        b = check(b.draft.location, options)
        b.raise_if_undecided()
    if any(item.depth == "values" for item in b.draft_errors):
        a = check(a.draft.location, options)
    return a, b


def _is_spare(name: str, pair: Pair, vocabulary: VocabularyChange | None) -> bool:
    """One draft may lack a map that says nothing new: t2d, or d2t at the full vocabulary."""
    has_same_tokens = vocabulary is not None and not (vocabulary.moved or vocabulary.added or vocabulary.removed)
    is_optional = name == "t2d" or (name == "d2t" and not pair.b.from_weights.reduced)
    return has_same_tokens and is_optional and pair.tensors[name].status in ("only_a", "only_b")


def _gaps(drafts: dict[str, Checkpoint], lacks_map: bool) -> Iterator[str]:
    if lone := [side for side, draft in drafts.items() if draft.location.is_config_only]:
        yield f"The weights were not compared, since {are(lone)} only a config."
    if lacks_map:
        yield "The vocabularies were not compared, since a draft has no usable map."
    for side, draft in drafts.items():
        if keys := sorted(draft.parsed.unreadable):
            yield f"In {side}, {are(keys)} not valid, so the default was compared instead."


def _open(location: Location) -> CheckResult:
    """A draft with errors is compared too, if its config and all its tensors can be read."""
    checked = check(location, Options(location.header_depth, report_verdicts=False))
    draft = checked.draft
    is_whole = location.is_config_only or (
        draft.complete_layout and all(map(draft.is_intact, draft.stored_tensors.values()))
    )
    if draft.parameters is None or not is_whole:
        causes = (f"{item.finding.message} {item.finding.hint}" for item in checked.draft_errors)
        cause = draft.unsupported or next(causes, checked.report.incomplete)
        raise CannotCheckError(printable(f"{location.label} cannot be compared. {cause}"), checked.report)
    return checked


def _measure(a: Checkpoint, b: Checkpoint, progress: Progress) -> Weights:
    one, other = _matrices(a), _matrices(b)
    return Weights(one, other, tensor_distances(one, other, progress))


def _compare_weights(
    a: Checkpoint, b: Checkpoint, weights: Weights
) -> tuple[dict[str, TensorChange], Vocabularies | None]:
    one, other = weights.a, weights.b
    tensors = tensor_changes(one, other, weights.distances)
    tensors |= {name: change for name in MAPS if (change := map_change(a, b, name))}
    old, new = meant_tokens(a), meant_tokens(b)
    if not old or not new:
        return tensors, None
    heads = (one[HEAD], other[HEAD]) if HEAD in one and HEAD in other else None
    fit = heads and (heads[0].height, heads[1].height, heads[0].width) == (len(old), len(new), heads[1].width)
    return tensors, Vocabularies(old, new, heads if fit else None)


def _matrices(draft: Checkpoint) -> dict[str, Matrix]:
    matrices = matrices_of(draft)
    for name, matrix in matrices.items():
        if not matrix.is_readable:
            stored = f"stores {clip(name)} as {matrix.tensor.type_name}, which diff cannot read"
            raise CannotCheckError(printable(f"{draft.location.label} {stored}. Compare a copy in another type."))
        draft.source.path(matrix.tensor.file)  # any download happens here, once, and not in each thread
    return matrices
