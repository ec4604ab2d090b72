"""Values that can be computed with, but that training for this target does not produce."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from eagle3_spec.io.arrays import same_bytes, tensor_bytes
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.values import FAMILY
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, HEAD, Kind
from eagle3_spec.wording import are, listing

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.head import HeadMatch

# docs/weights.md gives the measurements behind these thresholds.
_MIN_STRUCTURE, _WELL_TRAINED = 6, 100
_MIN_RMS, _MAX_RMS = 1e-4, 100
_MAX_NOT_POSITIVE = 0.25
_SURE_EVIDENCE, _NO_EVIDENCE = 6, 3.5


def _unreported(run: Run, kind: Kind = "matrix") -> list[StoredTensor]:
    """Leave out the weights whose values another rule has found wrong, so that one cause gives one finding."""
    found = (item.finding for item in run.found if item.family == FAMILY.name)
    reported = {name for finding in found for name in finding.tensors}
    return [tensor for tensor in run.weights_of_kind(kind) if tensor.name not in reported]


@Rule("weight-scale", FAMILY, "warning", "values")
def weight_scale(run: Run) -> Iterator[Problem]:
    """The root mean square of each unquantised matrix lies between 0.0001 and 100.

    Why: Trained matrices are far from both bounds. float16 bytes that are labelled bfloat16 fall below the lower one.
    Mend: Export the draft again, converting the values and not only the name of their type.
    """
    names = [tensor.name for tensor in _unreported(run) if tensor.name in run.samples]
    if odd := [name for name in names if not _MIN_RMS <= run.samples[name].rms <= _MAX_RMS]:
        rms = run.samples[odd[0]].rms
        message = f"{are(odd)} on a scale that no trained draft has: the root mean square of {odd[0]} is {rms:.2g}."
        hint = "Export the draft again, and check that its dtype was converted and not only relabelled."
        yield Problem(message, hint, tensors=odd, expected=f"{_MIN_RMS:g} to {_MAX_RMS:g}", actual=f"{rms:.2g}")
    run.need_every_byte()


@Rule("untrained", FAMILY, "warning", "values")
def untrained(run: Run) -> Iterator[Problem]:
    """No matrix still looks like its random initialisation. For the output of `synth`, that is only a note.

    Why: Such a draft loads and runs in every engine, and the target rejects nearly all that it proposes.
    Mend: Export the trained checkpoint, and check that the export loads every trained tensor.
    """
    matrices = [tensor.name for tensor in _unreported(run)]
    scores = {name: run.samples[name].structure for name in matrices if name in run.samples}
    judged = {name: score for name, score in scores.items() if score is not None}
    fresh = [name for name, score in judged.items() if score < _MIN_STRUCTURE]
    if run.draft.weights and "synthetic" in run.draft.weights.metadata and len(fresh) == len(judged):
        message = "These are synthetic weights from `eagle3-spec synth`. They predict nothing."
        yield Problem(message, "Use them for tests only.", severity="note")
        return
    # After brief training at a low rate, a matrix can still be close to its start although the draft is sound.
    others = [score for name, score in judged.items() if name not in fresh]
    if 0 < len(fresh) < len(others) and sorted(others)[len(others) // 2] < _WELL_TRAINED:
        raise Skipped("unavailable", f"cannot tell whether {are(fresh)} trained, since the others have barely moved")
    if fresh:
        scope = f"{'The whole' if len(fresh) == len(matrices) else 'Part of the'} draft looks untrained"
        evidence = f"within {max(judged[name] for name in fresh):.1f} standard errors of independent random values"
        message = f"{scope}: {are(fresh)} {evidence}. A trained matrix is more than {_MIN_STRUCTURE} away."
        yield Problem(message, "Export the trained checkpoint, with every tensor that it holds.", tensors=fresh)
    if left := len(matrices) - len(judged):
        raise Skipped("unavailable", f"{left} of {len(matrices)} matrices are quantised, sparse or too small to judge")
    run.need_every_byte()


@Rule("norm-values", FAMILY, "warning", "values")
def norm_values(run: Run) -> Iterator[Problem]:
    """At most a quarter of a norm's weights are zero or negative.

    Why: Some trainers store a norm's weight minus one. The engines multiply by the weight as it is stored.
    Mend: Add 1 to the norm weights when you export the draft.
    """
    names = [tensor.name for tensor in _unreported(run, "norm") if tensor.name in run.samples]
    odd = [name for name in names if run.samples[name].not_positive > _MAX_NOT_POSITIVE]
    # The norm of the token embeddings lies around zero in one trained model, so alone it is no evidence.
    if any(not name.endswith("input_layernorm.weight") for name in odd):
        share = run.samples[odd[0]].not_positive
        message = f"The weights of {listing(odd)} lie around zero or below: {share:.0%} of {odd[0]} is not positive."
        hint = "If the trainer's norms multiply by 1 + weight, add 1 to them in the export."
        yield Problem(message, hint, tensors=odd, expected="weights around 1")
    run.need_every_byte()


@Rule("copied-tensor", FAMILY, "warning", "values")
def copied_tensor(run: Run) -> Iterator[Problem]:
    """No matrix is a copy of another, except the head and the embedding table.

    Why: Two matrices never train to the same values. A converter has written one of them under both names.
    Mend: Export the draft again, and check how the converter maps and splits the tensors.
    """
    layout, groups = run.draft.layout, defaultdict(list)
    for tensor in _unreported(run):
        first_values = tensor_bytes(run.draft.source, tensor, 0, min(tensor.nbytes, 256))
        groups[tensor.dtype, tensor.shape, first_values].append(tensor)
    tables = {layout.tensors.get(HEAD), layout.tensors.get(EMBEDDING)}
    for first, *others in groups.values():
        copies = [other for other in others if {first, other} != tables and same_bytes(run.draft.source, first, other)]
        if names := [tensor.name for tensor in copies]:
            hint = "Export the draft again, and check how the converter maps and splits the tensors."
            yield Problem(f"{are(names)} an exact copy of {first.name}.", hint, tensors=[*names, first.name])
    run.need_every_byte()


@Rule("head-mismatch", FAMILY, "warning", "values", also_in=("target", "vocab"))
def head_mismatch(run: Run) -> Iterator[Problem]:
    """The head's rows resemble the target's rows for the tokens that d2t names, and fc reads the late state last.

    Why: A stale map, shuffled rows or another target of the same shape leave a valid draft that proposes wrong tokens.
    Mend: Export d2t, t2d and the head from the same training run, and check that this is the draft's target.
    """
    if (match := _head_match(run)) is None:
        return
    run.head_evidence = round(match.evidence, 1)
    if match.evidence < _NO_EVIDENCE:
        evidence = f"{match.evidence:.1f} standard errors, where a matching head gives over {_SURE_EVIDENCE}"
        message = f"{HEAD} fits the target's rows under this map no better than under a shifted one: {evidence}."
        hint = "Export d2t, t2d and the head from the same training run, and check that this is the draft's target."
        yield Problem(message, hint, tensors=run.draft.layout.stored_names([HEAD]))
    elif match.evidence < _SURE_EVIDENCE:
        raise Skipped("unavailable", "cannot tell, because the evidence is weak")
    elif (blocks := match.through_fc) and blocks[0].evidence > _SURE_EVIDENCE and _is_trained(run, FC):
        first, last, taps = blocks[0].excess, blocks[-1].excess, list(run.draft.spec.taps or ())
        if first > 2 * last and taps == sorted(taps):
            figures = f"its first block matches the target's head by {first:.2f}, and its last by {last:.2f}"
            hint = "The engines join the aux states lowest layer first. Put the column blocks of fc in that order."
            yield Problem(
                f"{FC} seems to read the aux states in reverse: {figures}.",
                hint,
                tensors=run.draft.layout.stored_names([FC]),
            )


def _is_trained(run: Run, name: str) -> bool:
    sample = run.samples.get(run.draft.layout.tensors[name].name)
    return sample is not None and (sample.structure or 0) >= _MIN_STRUCTURE


def _head_match(run: Run) -> "HeadMatch | None":
    """None for a draft that has no head of its own."""
    from eagle3_spec.checkpoint.head import PAIRS, match_head  # numpy is slow to import

    target, draft, spec = run.target, run.draft, run.draft.layout.spec
    if (head := draft.layout.tensors.get(HEAD)) is None or draft.target_files is None:
        return None
    fits = (spec.vocab_size, getattr(spec, spec.state_width_key)) == (target.vocab_size, target.hidden_size)
    if run.errors or not fits or head not in _unreported(run):
        raise Skipped("explained", "other findings come first")
    if (sample := run.samples.get(head.name)) is None or sample.structure is None or head.shape[0] < 2 * PAIRS:
        raise Skipped("unavailable", "the head is quantised, sparse or too small to judge")
    if not _is_trained(run, HEAD):
        raise Skipped("unavailable", "cannot tell, because the head is close to its initialisation")
    tokens, table = draft.proposed_tokens or list(range(head.shape[0])), draft.target_files.table(HEAD)
    if table is None or max(tokens) >= table.shape[0]:
        raise Skipped("unavailable", "the target's head is quantised, or not at hand")
    return match_head(draft, tokens, draft.target_files.location.source, table)
