"""Values that can be computed with, but that training for this target does not produce."""

from collections import defaultdict
from collections.abc import Iterator

from eagle3_spec.io.arrays import same_bytes, tensor_bytes
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.values import FAMILY
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, Kind
from eagle3_spec.wording import are, listing

# docs/weights.md gives the measurements behind these thresholds.
MIN_TRAINING, _CLEAR_STRUCTURE, _CLEAR_ROUNDING = 6, 100, 15
_MIN_RMS, _MAX_RMS, _MAX_EVENNESS = 1e-4, 100, 0.97
_MAX_NOT_POSITIVE = 0.25


def unreported(run: Run, kind: Kind = "matrix") -> list[StoredTensor]:
    """Leave out the weights whose values another rule has found wrong, so that one cause gives one finding."""
    found = (item.finding for item in run.found if item.family == FAMILY.name)
    reported = {name for finding in found for name in finding.tensors}
    return [tensor for tensor in run.weights_of_kind(kind) if tensor.name not in reported]


@Rule("weight-scale", FAMILY, "warning", "values")
def weight_scale(run: Run) -> Iterator[Problem]:
    """The root mean square of each matrix that is not FP8 lies between 0.0001 and 100, and its values differ in size.

    Why: float16 bytes labelled as bfloat16 are tiny, and bfloat16 bytes labelled as float16 are all near ±1.
    Mend: Export the draft again, converting the values and not only the name of their type.
    """
    names = [tensor.name for tensor in unreported(run) if tensor.name in run.samples]
    hint = "Export the draft again, and check that its dtype was converted and not only relabelled."
    if odd := [name for name in names if not _MIN_RMS <= run.samples[name].rms <= _MAX_RMS]:
        rms = run.samples[odd[0]].rms
        message = f"{are(odd)} on a scale that no trained draft has: the root mean square of {odd[0]} is {rms:.2g}."
        yield Problem(message, hint, tensors=odd, expected=f"{_MIN_RMS:g} to {_MAX_RMS:g}", actual=f"{rms:.2g}")
    elif even := [name for name in names if run.samples[name].evenness > _MAX_EVENNESS]:
        example = f"those of {even[0]} are all near ±{run.samples[even[0]].rms:.2g}"
        yield Problem(f"The values of {listing(even)} hardly differ in size: {example}.", hint, tensors=even)
    run.need_every_byte()


@Rule("untrained", FAMILY, "warning", "values")
def untrained(run: Run) -> Iterator[Problem]:
    """No matrix still looks like its random initialisation. For the output of `synth`, that is only a note.

    Why: Such a draft loads and runs in every engine, and the target rejects nearly all that it proposes.
    Mend: Export the trained checkpoint, and check that the export loads every trained tensor.
    """
    matrices = [tensor.name for tensor in unreported(run)]
    scores = {name: run.samples[name].training_score for name in matrices if name in run.samples}
    judged = {name: score for name, score in scores.items() if score is not None}
    fresh = [name for name, score in judged.items() if score < MIN_TRAINING]
    if run.draft.weights and "synthetic" in run.draft.weights.metadata and len(fresh) == len(judged):
        message = "These are synthetic weights from `eagle3-spec synth`. They predict nothing."
        yield Problem(message, "Use this draft for tests only.", tensors=matrices, severity="note")
        return
    # After brief training at a low rate, a matrix can still be close to its start although the draft is sound.
    others = [run.samples[name] for name in judged if name not in fresh]
    clear = [item for item in others if (item.structure or 0) >= _CLEAR_STRUCTURE or item.rounding >= _CLEAR_ROUNDING]
    if 0 < len(fresh) < len(others) and 2 * len(clear) < len(others):
        raise Skipped("unavailable", f"cannot tell whether {are(fresh)} trained, since the others have barely moved")
    if fresh:
        scope = f"{'The whole' if len(fresh) == len(matrices) else 'Part of the'} draft looks untrained"
        evidence = f"within {max(judged[name] for name in fresh):.1f} standard errors of independent random values"
        message = f"{scope}: {are(fresh)} {evidence}. A trained matrix is more than {MIN_TRAINING} away."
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
    names = [tensor.name for tensor in unreported(run, "norm") if tensor.name in run.samples]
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
    for tensor in unreported(run):
        first_values = tensor_bytes(run.draft.source, tensor, 0, min(tensor.nbytes, 256))
        groups[tensor.dtype, tensor.shape, first_values].append(tensor)
    tables = {layout.tensors.get(HEAD), layout.tensors.get(EMBEDDING)}
    for first, *others in groups.values():
        copies = [other for other in others if {first, other} != tables and same_bytes(run.draft.source, first, other)]
        if names := [tensor.name for tensor in copies]:
            hint = "Export the draft again, and check how the converter maps and splits the tensors."
            yield Problem(f"{are(names)} an exact copy of {first.name}.", hint, tensors=[*names, first.name])
    run.need_every_byte()
