"""Find the tensors that a conversion has lost, zeroed, swapped, reordered or replaced."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.diff.tensors import Distance, Matrix, checksum, distance, whole_head_rows
from eagle3_spec.commands.diff.vocabulary import Vocabularies
from eagle3_spec.report.diff import TensorChange, VocabularyChange
from eagle3_spec.report.validation import Finding, Severity
from eagle3_spec.rules.diff import (
    CHECK_CONVERTER,
    NOT_FINITE,
    TENSOR_LOST,
    TENSOR_REORDERED,
    TENSOR_REPLACED,
    TENSOR_ZEROED,
    TENSORS_SWAPPED,
)
from eagle3_spec.spec.draft import ascending
from eagle3_spec.spec.tensors.stored import FLOATS
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, MAPS
from eagle3_spec.wording import listing, names_are

# The largest relative change that a cast to another float dtype causes, and the largest that quantisation causes.
_MAX_CAST_CHANGE = 0.01
_MAX_QUANTISATION_CHANGE = 0.3
# Unrelated tensors of equal norm have a relative change of about 1.41. Anything above this counts as unrelated.
_UNRELATED_CHANGE = 0.5
_UNRELATED_COSINE = 0.2
# A tensor of B was swapped if its distance to another tensor of A is below this fraction of its distance to the
# tensor of the same name.
_SWAPPED_MATRIX_RATIO = 0.35
_SWAPPED_VECTOR_RATIO = 0.1
# A permutation keeps a tensor's squared norm, within these relative tolerances.
_NORM_TOLERANCE = 1e-5
_NORM_TOLERANCE_AFTER_ROUNDING = 0.05
_SAMPLED_VALUES = 2**16
_CORNER_SIZE = 128


@dataclass(frozen=True)
class Pair:
    """Two drafts, and the measured differences between their tensors. Without weights, nothing is measured."""

    a: Checkpoint
    b: Checkpoint
    matrices_a: dict[str, Matrix] = field(default_factory=dict)
    matrices_b: dict[str, Matrix] = field(default_factory=dict)
    distances: dict[str, Distance] = field(default_factory=dict)
    """The distance for each weight that has the same shape in both drafts."""
    changes: dict[str, TensorChange] = field(default_factory=dict)
    """The change in every tensor of either draft, including the vocabulary maps."""
    vocabularies: Vocabularies | None = None

    @cached_property
    def vocabulary_change(self) -> VocabularyChange | None:
        return self.vocabularies.change() if self.vocabularies else None

    @cached_property
    def weight_changes(self) -> dict[str, TensorChange]:
        """The changes of the tensors that both drafts have, without the vocabulary maps."""
        return {
            name: change
            for name, change in self.changes.items()
            if change.dtype_a and change.dtype_b and name not in MAPS
        }

    @property
    def is_conversion(self) -> bool:
        """Whether B has A's weights, possibly in another dtype. lm_head and the embedding table may differ."""
        names = [name for name in self.weight_changes if name not in (HEAD, EMBEDDING)]
        return bool(names) and all(map(self.keeps_values, names))

    @cached_property
    def is_made_from_a(self) -> bool:
        """Whether at least half of B's matrices resemble A's, as they do after a conversion or a fine-tune."""
        changes = [change.relative_change for change in self.weight_changes.values() if _is_matrix(change)]
        related = sum(change is not None and change < _UNRELATED_CHANGE for change in changes)
        return 2 * related >= max(len(changes), 1)

    def keeps_values(self, name: str) -> bool:
        """Return whether B has A's values of this tensor, possibly rounded to another dtype."""
        change = self.changes[name]
        if change.status == "same":
            return True
        dtypes = {change.dtype_a, change.dtype_b}
        limit = _MAX_CAST_CHANGE if dtypes <= set(FLOATS.values()) else _MAX_QUANTISATION_CHANGE
        return len(dtypes) > 1 and change.relative_change is not None and change.relative_change < limit


def _is_matrix(change: TensorChange) -> bool:
    return len(change.shape_a or ()) == 2


def damage_findings(pair: Pair) -> Iterator[Finding]:
    yield from _not_finite(pair)
    if pair.is_made_from_a:  # two drafts that were trained separately may have different tensors
        yield from _lost(pair)

    # From here on, a tensor is reported only under the first kind of damage that fits it.
    suspects = [
        name
        for name, change in pair.weight_changes.items()
        if change.status != "same" and not _is_expected_to_move(name, pair)
    ]
    if zeroed := [name for name in suspects if name in pair.distances and not pair.distances[name].squared_norm_b]:
        yield TENSOR_ZEROED.finding(
            f"{names_are(zeroed)} all zeros in B, but not in A.", CHECK_CONVERTER, tensors=zeroed
        )

    suspects = [name for name in suspects if name not in zeroed]
    if origins := {name: origin for name in suspects if (origin := _swapped_with(name, pair))}:
        swaps = listing(f"{name} has the values of A's {origin}" for name, origin in origins.items())
        yield TENSORS_SWAPPED.finding(f"In B, {swaps}.", CHECK_CONVERTER, tensors=origins)

    suspects = [name for name in suspects if name not in origins]
    if reordered := [name for name in suspects if _is_permuted(name, pair) or _is_transposed(name, pair)]:
        message = (
            f"In B, {names_are(reordered)} transposed or permuted: the values match A's, but their order does not."
        )
        yield TENSOR_REORDERED.finding(message, CHECK_CONVERTER, tensors=reordered)

    suspects = [name for name in suspects if name not in reordered]
    if reset := [name for name in suspects if _was_reset(name, pair)]:
        message = f"{names_are(reset)} all ones in B, like a newly initialised norm, but not in A."
        yield TENSOR_REPLACED.finding(message, CHECK_CONVERTER, tensors=reset)

    suspects = [name for name in suspects if name not in reset and name in pair.distances]
    most_are_unchanged = 2 * sum(map(pair.keeps_values, pair.weight_changes)) > len(pair.weight_changes)
    if most_are_unchanged:
        yield from _replaced_in_conversion(suspects, pair)
    elif pair.is_made_from_a:
        yield from _replaced_in_fine_tune(suspects, pair)


def _not_finite(pair: Pair) -> Iterator[Finding]:
    changes = pair.weight_changes.items()
    if names := [name for name, change in changes if change.status == "changed" and change.relative_change is None]:
        message = f"In {listing(names)}, one of the drafts has NaN or infinite values where the other does not."
        yield NOT_FINITE.finding(message, NOT_FINITE.fix, tensors=names)


def _lost(pair: Pair) -> Iterator[Finding]:
    unused = {tensor.name for tensor in pair.a.layout.unknown}
    lost = [
        name
        for name, change in pair.changes.items()
        if change.status == "only_a" and "." in name and name not in unused  # the dot excludes d2t and t2d
    ]
    if needed := [name for name in lost if name != EMBEDDING]:
        yield TENSOR_LOST.finding(f"{names_are(needed)} in A, but missing from B.", CHECK_CONVERTER, tensors=needed)
    if EMBEDDING in lost:
        yield TENSOR_LOST.finding(
            f"{EMBEDDING} is in A, but missing from B, so the engines will use the target's embedding table.",
            "Run `eagle3-spec validate A --target TARGET` to check that A's table is a copy of the target's. If it is, "
            "no change is needed.",
            severity="warning",
            tensors=[EMBEDDING],
        )


def _is_expected_to_move(name: str, pair: Pair) -> bool:
    """Return whether another change explains why this tensor's values have moved.

    The rows of lm_head move with the vocabulary map. The blocks of fc, and its norms, move with the order of the taps.
    """
    if name == HEAD:
        vocabulary = pair.vocabulary_change
        if vocabulary is None or not vocabulary.has_changed:
            return False
        return vocabulary.head_change is None or vocabulary.head_change < _UNRELATED_CHANGE
    taps_a = pair.a.from_weights.taps
    taps_b = pair.b.from_weights.taps
    taps_are_reordered = bool(taps_a and taps_b and taps_a != taps_b and ascending(taps_a) == ascending(taps_b))
    row = pair.b.layout.table.get(name)
    return taps_are_reordered and row is not None and (row.has_tap_blocks or row.tap_index is not None)


def _swapped_with(name: str, pair: Pair) -> str | None:
    """Return the name of the other tensor in A whose values B stores under `name`, or None if there is none."""
    in_b = pair.matrices_b[name]
    candidates = [other for other, matrix in pair.matrices_a.items() if matrix.shape == in_b.shape and other != name]
    if not candidates or not in_b.width or not in_b.height:
        return None

    def distance_to(name_in_a: str) -> float:
        in_a = pair.matrices_a[name_in_a]
        rows = min(whole_head_rows(_SAMPLED_VALUES // in_b.width, in_a, in_b), in_b.height)  # the first rows suffice
        return distance(in_b.rows(0, rows), in_a.rows(0, rows)).relative

    same_name_distance = distance_to(name) if name in pair.distances else 1.0
    closest_distance, closest_name = min((distance_to(candidate), candidate) for candidate in candidates)
    ratio = _SWAPPED_MATRIX_RATIO if len(in_b.shape) > 1 else _SWAPPED_VECTOR_RATIO
    return closest_name if closest_distance < min(same_name_distance, 1) * ratio else None


def _is_permuted(name: str, pair: Pair) -> bool:
    """Return whether the tensor has exactly the same values in both drafts, in any order."""
    in_a = pair.matrices_a[name]
    in_b = pair.matrices_b[name]
    # A checksum reads the whole tensor again, so first rule out what cannot be a permutation.
    if name in pair.distances:
        is_possible = pair.distances[name].has_same_norm(_NORM_TOLERANCE)
    else:
        is_possible = math.prod(in_a.shape) == math.prod(in_b.shape)
    return is_possible and checksum(in_a) == checksum(in_b)


def _is_transposed(name: str, pair: Pair) -> bool:
    """Return whether B's matrix is the transpose of A's, even if its values were also rounded or fine-tuned."""
    in_a = pair.matrices_a[name]
    in_b = pair.matrices_b[name]
    if len(in_a.shape) != 2 or in_a.shape != in_b.shape[::-1]:
        return False
    if name in pair.distances and pair.distances[name].relative <= _UNRELATED_CHANGE:
        return False
    # The top left corners are enough to recognise a transpose.
    size = min(whole_head_rows(_CORNER_SIZE, in_a, in_b), *in_a.shape)
    if size < 2 or size % in_a.interleaved_rows or size % in_b.interleaved_rows:
        return False
    return distance(in_a.rows(0, size)[:, :size].T, in_b.rows(0, size)[:, :size]).relative < _UNRELATED_CHANGE


def _was_reset(name: str, pair: Pair) -> bool:
    """Return whether a norm has become all ones, which happens when a loader does not find the norm's name."""
    in_b = pair.matrices_b[name]
    if not pair.is_made_from_a or pair.keeps_values(name) or len(in_b.shape) != 1 or name not in pair.distances:
        return False
    return bool((in_b.rows(0, in_b.height) == 1).all())


def _replaced_in_conversion(suspects: list[str], pair: Pair) -> Iterator[Finding]:
    """Yield findings for the tensors that changed by more than rounding, although most tensors did not."""
    hints: dict[Severity, str] = {
        "error": CHECK_CONVERTER,
        "warning": "Convert A again, unless you fine-tuned only these tensors on purpose.",
    }
    severities = {name: _replacement_severity(name, pair) for name in suspects if not pair.keeps_values(name)}
    for severity, hint in hints.items():
        if names := [name for name in severities if severities[name] == severity]:
            message = (
                f"Most of B's weights match A's, but {listing(names)} changed by more than rounding: "
                f"{names[0]} differs by {pair.distances[names[0]].relative:.0%}."
            )
            yield TENSOR_REPLACED.finding(message, hint, severity=severity, tensors=names)


def _replacement_severity(name: str, pair: Pair) -> Severity | None:
    """Return "error" if a conversion damaged this tensor, "warning" if it may have, and None if there is no sign."""
    change = pair.weight_changes[name]
    if change.relative_change is None:
        return None  # diff-not-finite reports it
    has_new_dtype = change.dtype_a != change.dtype_b
    if pair.distances[name].relative <= _UNRELATED_CHANGE:
        return "warning" if has_new_dtype else None  # B may be a fine-tune in which the other tensors were frozen
    if name == HEAD and "d2t" in pair.changes and pair.changes["d2t"].status != "same":
        return "warning"  # lm_head may have been trained from scratch for the new vocabulary map
    # A tensor that was retrained on purpose would probably have the same dtype and a different norm.
    is_damaged = has_new_dtype or pair.distances[name].has_same_norm(_NORM_TOLERANCE_AFTER_ROUNDING)
    return "error" if is_damaged else "warning"


def _replaced_in_fine_tune(suspects: list[str], pair: Pair) -> Iterator[Finding]:
    """Yield a finding for the matrices that do not correlate with A's. A fine-tuned or pruned matrix still would."""
    matrices = (name for name in suspects if _is_matrix(pair.weight_changes[name]))
    if names := [name for name in matrices if pair.distances[name].cosine < _UNRELATED_COSINE]:
        yield TENSOR_REPLACED.finding(
            f"Most of B's weights are close to A's, but {names_are(names)} unrelated to A's values.",
            "Convert A again, unless you trained these tensors from scratch on purpose.",
            severity="warning",
            tensors=names,
        )
