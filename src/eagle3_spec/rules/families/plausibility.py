"""Rules about weights that are finite and nonzero, but that do not look like the result of training."""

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
from eagle3_spec.wording import count, listing, names_are

if TYPE_CHECKING:
    from eagle3_spec.io.samples import Sample

# docs/evidence.md gives the measurements behind these thresholds.
MIN_TRAINING_SCORE = 6  # a matrix's distance from independent random values, in standard errors
_MIN_RMS = 1e-4
_MAX_RMS = 100
_MAX_EVENNESS = 0.97  # 1 means that all values have the same magnitude, and a normal distribution has 0.8
# If all values are FP8 numbers or integers, and the largest reaches this size, their scales were never applied.
_MIN_UNSCALED_PEAK = {"FP8": 64, "integer": 7}
_MAX_NOT_POSITIVE_SHARE = 0.25
# Limits on the root mean square of norm weights. Each is enough for `_is_centred_on_zero`.
_NORM_AROUND_ZERO = 0.5  # for one post-attention or final norm that is also often negative
_SMALL_NORM = 0.25  # for all norms, including the final norm
_TINY_NORM = 0.04  # for all the layers' norms, if there are at least three


def weights_without_findings(run: Run, kind: Kind = "matrix") -> list[StoredTensor]:
    """Return the weights whose values no earlier rule has reported, so that one cause gives one finding."""
    findings = (record.finding for record in run.found if record.family is FAMILY)
    reported = {name for finding in findings if finding.severity != "note" for name in finding.tensors}
    return [tensor for tensor in run.weights_of_kind(kind) if tensor.name not in reported]


def _samples_without_findings(run: Run, kind: Kind = "matrix") -> dict[str, "Sample"]:
    names = (tensor.name for tensor in weights_without_findings(run, kind))
    return {name: run.samples[name] for name in names if name in run.samples}


@Rule("weight-scale", FAMILY, "error", "values", effect="degrades")
def weight_scale(run: Run) -> Iterator[Problem]:
    """Checks that each matrix has values of a plausible size and spread.

    It is an error if all rows of a matrix are the same, if float16 bytes are labelled as bfloat16 or the reverse, or
    if a quantised matrix has lost its scales. It is a warning if a matrix's root mean square is below 0.0001 or above
    100, or if all its values have nearly the same magnitude. FP8 matrices are not checked.

    Why: The engines load such values without an error, and the target then rejects nearly all draft tokens.
    Fix: Export the draft again. When you change the dtype, convert the values instead of relabelling them.
    """
    samples = _samples_without_findings(run)
    hint = "Export the draft again, and check that the export converts the values and applies any quantisation scales."
    if corrupted := {name: cause for name in samples if (cause := _describe_corruption(run, name))}:
        first, *others = corrupted
        more = f" There are invalid values in {count(len(others), 'other weight')} too." if others else ""
        yield Problem(f"{first} {corrupted[first]}.{more}", hint, tensors=list(corrupted))
    elif extreme := [name for name, sample in samples.items() if not _MIN_RMS <= sample.rms <= _MAX_RMS]:
        rms = f"{samples[extreme[0]].rms:.2g}"
        expected = f"{_MIN_RMS:g} to {_MAX_RMS:g}"
        message = (
            f"The values of {listing(extreme)} are too large or too small for a trained draft. "
            f"The root mean square of {extreme[0]} is {rms}, and the normal range is {expected}."
        )
        yield Problem(message, hint, tensors=extreme, expected=expected, actual=rms, severity="warning")
    elif uniform := [name for name, sample in samples.items() if sample.evenness > _MAX_EVENNESS]:
        example = f"The values of {uniform[0]} are all near ±{samples[uniform[0]].rms:.2g}."
        message = f"In {listing(uniform)}, nearly all values have the same magnitude. {example}"
        yield Problem(message, hint, tensors=uniform, severity="warning")
    run.require_intact_files()


def _describe_corruption(run: Run, name: str) -> str | None:
    """Return a clause, to follow the matrix's name, that says why its values cannot be the trained ones."""
    sample = run.samples[name]
    peak = run.scans[name].peak
    if sample.has_equal_rows and sample.rms:
        return "has the same values in every row"
    if sample.true_dtype:
        return f"contains {sample.true_dtype} bytes that were relabelled as the other 16-bit type instead of converted"
    if sample.grid and peak >= _MIN_UNSCALED_PEAK[sample.grid]:
        return f"contains {sample.grid} values up to {peak:g}, so it was quantised and then cast without its scales"
    return None


@Rule("untrained", FAMILY, "error", "values", effect="degrades")
def untrained(run: Run) -> Iterator[Problem]:
    """Checks that the weights look trained, and not randomly initialised.

    A random lm_head is an error. It is a warning if fc, the embedding table or several other matrices look random,
    because short training may leave no measurable trace in them. A single random matrix in a decoder layer is only a
    note, and so is a draft made by `eagle3-spec synth`.

    Why: An untrained draft loads and runs in every engine, but the target rejects nearly all of its tokens.
    Fix: Export the trained checkpoint, and check that the export script loads every trained tensor.
    """
    matrices = [tensor.name for tensor in weights_without_findings(run)]
    samples = _samples_without_findings(run)
    scores = {name: sample.training_score for name, sample in samples.items() if sample.training_score is not None}
    random_scores = {name: score for name, score in scores.items() if score < MIN_TRAINING_SCORE}
    if run.draft.weights and "synthetic" in run.draft.weights.metadata and random_scores == scores:
        message = "These are synthetic weights from `eagle3-spec synth`, so the draft cannot predict anything."
        yield Problem(message, "Use this draft for tests only.", tensors=matrices, severity="note")
        return
    if random_scores:
        yield _untrained_problem(run, random_scores, is_whole_draft=len(random_scores) == len(matrices))
    if unscored := len(matrices) - len(scores):
        reason = f"{unscored} of {len(matrices)} matrices are quantised, sparse or too small to check"
        raise Skipped("unavailable", reason)
    run.require_intact_files()


def _untrained_problem(run: Run, scores: dict[str, float], *, is_whole_draft: bool) -> Problem:
    """Report the matrices that look random. The severity depends on how much the draft relies on them."""
    layout = run.draft.layout
    names = list(scores)
    message = (
        f"{'The whole' if is_whole_draft else 'Part of the'} draft looks untrained: {names_are(names)} "
        f"indistinguishable from random values (within {max(scores.values()):.1f} standard errors, where training "
        f"gives more than {MIN_TRAINING_SCORE})."
    )
    hint = "Export the trained checkpoint, and check that the export includes every trained tensor."
    head = EMBEDDING if HEAD not in layout.tensors and layout.spec.tie_word_embeddings else HEAD
    if layout.stored_names([head])[0] in names:
        return Problem(f"{message} With a random lm_head, a draft predicts almost nothing.", hint, tensors=names)
    is_single_decoder_matrix = len(names) == 1 and names[0] not in layout.stored_names([FC, EMBEDDING])
    hint += " A briefly trained draft can look like this too. Run `eagle3-spec probe` to check."
    return Problem(message, hint, tensors=names, severity="note" if is_single_decoder_matrix else "warning")


@Rule("norm-values", FAMILY, "error", "values", after=("weight-scale",), effect="degrades")
def norm_values(run: Run) -> Iterator[Problem]:
    """Checks that the norm weights are not centred on zero.

    For norms that are not clearly centred on zero, it is a warning if over a quarter of a norm's weights are zero or
    negative, or if its root mean square is below 0.0001.

    Why: Some trainers multiply by 1 + weight, and so store weights around zero. The engines multiply by the stored
    weight itself.
    Fix: Add 1 to the norm weights when you export the draft.
    """
    layout = run.draft.layout
    by_stored_name = _samples_without_findings(run, "norm")
    samples = {name: sample for name, tensor in layout.tensors.items() if (sample := by_stored_name.get(tensor.name))}
    hint = "Add 1 to the norm weights when you export the draft, if your trainer's norms multiply by 1 + weight."
    often_negative = [name for name, sample in samples.items() if sample.not_positive > _MAX_NOT_POSITIVE_SHARE]
    if _is_centred_on_zero(samples, often_negative):
        names = layout.stored_names(name for name, sample in samples.items() if sample.rms < _NORM_AROUND_ZERO)
        message = f"The values of {listing(names)} are around 0, but norm weights are normally around 1."
        yield Problem(message, hint, tensors=names, expected="weights around 1")
    # In one real trained model the norm of the token embeddings is around zero, so that norm alone proves nothing.
    elif any(not name.endswith("input_layernorm.weight") for name in often_negative):
        names = layout.stored_names(often_negative)
        share = samples[often_negative[0]].not_positive
        message = f"Many values of {listing(names)} are zero or negative: {share:.0%} of those in {names[0]}."
        yield Problem(message, hint, tensors=names, expected="weights around 1", severity="warning")
    elif tiny := layout.stored_names(name for name, sample in samples.items() if sample.rms < _MIN_RMS):
        message = f"The values of {listing(tiny)} are nearly zero: their root mean square is below {_MIN_RMS:g}."
        yield Problem(message, "Export the draft again.", tensors=tiny, expected="weights around 1", severity="warning")
    run.require_intact_files()


def _is_centred_on_zero(samples: dict[str, "Sample"], often_negative: list[str]) -> bool:
    """Return whether the norms look centred on zero.

    Small or negative input norms are not enough, because a pretrained model's first layer can have them.
    """
    late = (name for name in often_negative if name == FINAL_NORM or name.endswith("post_attention_layernorm.weight"))
    if any(samples[name].rms < _NORM_AROUND_ZERO for name in late):
        return True
    layer_rms = [sample.rms for name, sample in samples.items() if layer_of(name) is not None]
    if len(layer_rms) < 2:
        return False
    are_all_small = FINAL_NORM in samples and max(sample.rms for sample in samples.values()) < _SMALL_NORM
    return are_all_small or (len(layer_rms) > 2 and max(layer_rms) < _TINY_NORM)


@Rule("copied-tensor", FAMILY, "warning", "values")
def copied_tensor(run: Run) -> Iterator[Problem]:
    """Checks that no matrix is an exact copy of another.

    lm_head may be a copy of the embedding table.

    Why: Training never gives two matrices the same values, so a converter has written one matrix under both names.
    Fix: Export the draft again, and check how the converter renames and splits the tensors.
    """
    source = run.draft.source
    lookalikes = defaultdict(list)
    for tensor in weights_without_findings(run):
        first_bytes = tensor_bytes(source, tensor, 0, min(tensor.nbytes, 256))
        lookalikes[tensor.dtype, tensor.shape, first_bytes].append(tensor)
    may_be_tied = {run.draft.layout.tensors.get(name) for name in (HEAD, EMBEDDING)}
    for first, *others in lookalikes.values():
        copies = [other.name for other in others if {first, other} != may_be_tied and same_bytes(source, first, other)]
        if copies:
            hint = "Export the draft again, and check how the converter renames and splits the tensors."
            yield Problem(f"{names_are(copies)} an exact copy of {first.name}.", hint, tensors=[*copies, first.name])
    run.require_intact_files()
