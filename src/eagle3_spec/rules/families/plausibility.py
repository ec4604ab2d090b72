"""Values that can be computed with, but that training for this target does not produce."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from eagle3_spec.io.arrays import same_bytes, tensor_bytes
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.values import FAMILY
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, FINAL_NORM, HEAD, Kind
from eagle3_spec.wording import are, count, listing

if TYPE_CHECKING:
    from eagle3_spec.io.samples import Sample

# docs/weights.md gives the measurements behind these thresholds.
MIN_TRAINING = 6
_MIN_RMS, _MAX_RMS, _MAX_EVENNESS = 1e-4, 100, 0.97
# If all values are FP8 numbers or integers, and the largest reaches this size, their scales were never applied.
_MIN_UNSCALED_PEAK = {"FP8": 64, "integer": 7}
_MAX_NOT_POSITIVE, _AROUND_ZERO, _SMALL_NORM, _TINY_NORM = 0.25, 0.5, 0.25, 0.04


def unreported(run: Run, kind: Kind = "matrix") -> list[StoredTensor]:
    """Leave out the weights whose values another rule has found wrong, so that one cause gives one finding."""
    found = (item.finding for item in run.found if item.family is FAMILY)
    reported = {name for finding in found if finding.severity != "note" for name in finding.tensors}
    return [tensor for tensor in run.weights_of_kind(kind) if tensor.name not in reported]


@Rule("weight-scale", FAMILY, "error", "values", effect="degrades")
def weight_scale(run: Run) -> Iterator[Problem]:
    """No matrix repeats one row, has the wrong 16-bit type as its label, or was quantised and then lost its scales.

    It is a warning if a matrix's root mean square is below 0.0001 or above 100, or its values hardly differ in size.
    FP8 matrices are not judged.

    Why: The engines load such values as they are, and the target rejects nearly all that the draft proposes.
    Fix: Export the draft again, converting the values and not only the name of their type.
    """
    names = [tensor.name for tensor in unreported(run) if tensor.name in run.samples]
    hint = "Export the draft again, and check that its values were converted, with any scales applied."
    if dead := {name: cause for name in names if (cause := _why_dead(run, name))}:
        first, *others = dead
        more = f" There are invalid values in {count(len(others), 'other weight')} too." if others else ""
        yield Problem(f"{first} {dead[first]}.{more}", hint, tensors=list(dead))
    elif odd := [name for name in names if not _MIN_RMS <= run.samples[name].rms <= _MAX_RMS]:
        rms = run.samples[odd[0]].rms
        message = f"{are(odd)} on a scale that no trained draft has: the root mean square of {odd[0]} is {rms:.2g}."
        yield Problem(
            message,
            hint,
            tensors=odd,
            expected=f"{_MIN_RMS:g} to {_MAX_RMS:g}",
            actual=f"{rms:.2g}",
            severity="warning",
        )
    elif even := [name for name in names if run.samples[name].evenness > _MAX_EVENNESS]:
        example = f"those of {even[0]} are all near ±{run.samples[even[0]].rms:.2g}"
        yield Problem(
            f"The values of {listing(even)} hardly differ in size: {example}.", hint, tensors=even, severity="warning"
        )
    run.need_every_byte()


def _why_dead(run: Run, name: str) -> str | None:
    """Say why a matrix is certainly not what was trained, as the rest of a sentence about it."""
    sample, peak = run.samples[name], run.scans[name].peak
    if sample.has_equal_rows and sample.rms:
        return "has the same values in every row"
    if sample.true_dtype:
        return f"holds {sample.true_dtype} bytes that were labelled as the other 16-bit type instead of being converted"
    if sample.grid and peak >= _MIN_UNSCALED_PEAK[sample.grid]:
        return f"holds {sample.grid} values up to {peak:g}, so it was quantised and then cast without its scales"
    return None


@Rule("untrained", FAMILY, "error", "values", effect="degrades")
def untrained(run: Run) -> Iterator[Problem]:
    """The head does not look like its random initialisation.

    It is a warning if fc, the embedding table or several other matrices look random, since brief training may leave
    no trace in them. A single such decoder matrix, or a draft made by `synth`, gives only a note.

    Why: Such a draft loads and runs in every engine, and the target rejects nearly all that it proposes.
    Fix: Export the trained checkpoint, and check that the export loads every trained tensor.
    """
    layout, matrices = run.draft.layout, [tensor.name for tensor in unreported(run)]
    scores = {name: run.samples[name].training_score for name in matrices if name in run.samples}
    judged = {name: score for name, score in scores.items() if score is not None}
    fresh = [name for name, score in judged.items() if score < MIN_TRAINING]
    if run.draft.weights and "synthetic" in run.draft.weights.metadata and len(fresh) == len(judged):
        message = "These are synthetic weights from `eagle3-spec synth`. They predict nothing."
        yield Problem(message, "Use this draft for tests only.", tensors=matrices, severity="note")
        return
    if fresh:
        scope = f"{'The whole' if len(fresh) == len(matrices) else 'Part of the'} draft looks untrained"
        evidence = f"within {max(judged[name] for name in fresh):.1f} standard errors of independent random values"
        message = f"{scope}: {are(fresh)} {evidence}. A trained matrix is more than {MIN_TRAINING} away."
        hint = "Export the trained checkpoint, with every tensor that it holds."
        head = EMBEDDING if HEAD not in layout.tensors and layout.spec.tie_word_embeddings else HEAD
        if layout.stored_names([head])[0] in fresh:
            yield Problem(f"{message} With a random head, a draft predicts almost nothing.", hint, tensors=fresh)
        else:
            is_one_in_layer = len(fresh) == 1 and fresh[0] not in layout.stored_names([FC, EMBEDDING])
            hint += " A briefly trained draft can look like this too. Run `eagle3-spec probe` to check."
            yield Problem(message, hint, tensors=fresh, severity="note" if is_one_in_layer else "warning")
    if left := len(matrices) - len(judged):
        raise Skipped("unavailable", f"{left} of {len(matrices)} matrices are quantised, sparse or too small to judge")
    run.need_every_byte()


@Rule("norm-values", FAMILY, "error", "values", after=("weight-scale",), effect="degrades")
def norm_values(run: Run) -> Iterator[Problem]:
    """Norm weights are not centred on zero.

    The rule only warns if a norm is not centred on zero, but over a quarter of its weights are zero or negative, or
    its root mean square is below 0.0001.

    Why: Some trainers store a norm's weight minus one. The engines multiply by the weight as it is stored.
    Fix: Add 1 to the norm weights when you export the draft.
    """
    layout, judged = run.draft.layout, unreported(run, "norm")
    samples = {
        name: run.samples[item.name]
        for name, item in layout.tensors.items()
        if item in judged and item.name in run.samples
    }
    hint = "If the trainer's norms multiply by 1 + weight, add 1 to them in the export."
    odd = [name for name, sample in samples.items() if sample.not_positive > _MAX_NOT_POSITIVE]
    if _is_centred_on_zero(samples, odd):
        names = layout.stored_names(name for name, sample in samples.items() if sample.rms < _AROUND_ZERO)
        message = f"The weights of {listing(names)} lie around zero, but a norm's weights start at 1."
        yield Problem(message, hint, tensors=names, expected="weights around 1")
    # The norm of the token embeddings lies around zero in one trained model, so alone it is no evidence.
    elif any(not name.endswith("input_layernorm.weight") for name in odd):
        share, names = samples[odd[0]].not_positive, layout.stored_names(odd)
        message = (
            f"The weights of {listing(names)} lie around zero or below: {share:.0%} of {names[0]} is not positive."
        )
        yield Problem(message, hint, tensors=names, expected="weights around 1", severity="warning")
    elif tiny := layout.stored_names(name for name, sample in samples.items() if sample.rms < _MIN_RMS):
        message = f"The weights of {listing(tiny)} are nearly zero: their root mean square is below {_MIN_RMS:g}."
        yield Problem(message, "Export the draft again.", tensors=tiny, expected="weights around 1", severity="warning")
    run.need_every_byte()


def _is_centred_on_zero(samples: dict[str, "Sample"], often_negative: list[str]) -> bool:
    """Return whether the norms look centred on zero.

    Small or negative input norms are not enough, because a pretrained model's first layer can have them.
    """
    late = (name for name in often_negative if name == FINAL_NORM or name.endswith("post_attention_layernorm.weight"))
    if any(samples[name].rms < _AROUND_ZERO for name in late):
        return True
    in_layers = [sample.rms for name, sample in samples.items() if layer_of(name) is not None]
    if len(in_layers) < 2:
        return False
    are_all_small = FINAL_NORM in samples and max(sample.rms for sample in samples.values()) < _SMALL_NORM
    return are_all_small or (len(in_layers) > 2 and max(in_layers) < _TINY_NORM)


@Rule("copied-tensor", FAMILY, "warning", "values")
def copied_tensor(run: Run) -> Iterator[Problem]:
    """No matrix is a copy of another, except the head and the embedding table.

    Why: Two matrices never train to the same values. A converter has written one of them under both names.
    Fix: Export the draft again, and check how the converter maps and splits the tensors.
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
