"""Find the tensors that a conversion has lost, zeroed, swapped or reordered."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from eagle3_spec.commands.diff.findings import Pair
from eagle3_spec.commands.diff.matrices import Matrix
from eagle3_spec.commands.diff.tensors import Distance, checksum, distance
from eagle3_spec.report.validation import Finding, Severity
from eagle3_spec.spec.draft import ascending
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import are, listing

_CONVERT_AGAIN = "Convert A again, and check how the converter names, splits and reshapes these tensors."
# Unrelated tensors of equal norm have a relative distance of about 1.41. Treat anything above this as unrelated.
UNRELATED = 0.5
# A tensor was swapped if its distance to another tensor of A is below this share of that to the one of its own name.
_SWAPPED_MATRIX, _SWAPPED_VECTOR = 0.35, 0.1
_NORM_TOLERANCE, _NORM_TOLERANCE_AFTER_ROUNDING = 1e-5, 0.05
_SAMPLED_VALUES = 2**16
_CORNER = 128
_UNCORRELATED = 0.2


@dataclass(frozen=True)
class Weights:
    a: dict[str, Matrix]
    b: dict[str, Matrix]
    distances: dict[str, Distance]


def damage_findings(pair: Pair, weights: Weights) -> Iterator[Finding]:
    """Yield one finding for each kind of damage. A tensor is reported under the first kind that fits it."""
    yield from _lost(pair)
    remaining = [
        name for name, item in pair.weights.items() if item.status != "same" and not _moves_on_purpose(pair, name)
    ]
    if zeroed := [
        name for name in remaining if name in weights.distances and not weights.distances[name].squared_norm_b
    ]:
        yield _finding("diff-tensor-zeroed", f"{are(zeroed)} all zeros in B, but not in A.", zeroed)
    remaining = [name for name in remaining if name not in zeroed]
    if origins := {name: origin for name in remaining if (origin := _swapped_with(name, weights))}:
        facts = (f"{name} holds A's {origin}" for name, origin in origins.items())
        yield _finding("diff-tensors-swapped", f"In B, {listing(facts)}.", list(origins))
    remaining = [name for name in remaining if name not in origins]
    if reordered := [name for name in remaining if _has_same_values(name, weights) or _is_transposed(name, weights)]:
        message = f"In B, {are(reordered)} transposed or permuted: the values match A's, but their order does not."
        yield _finding("diff-tensor-reordered", message, reordered)
    remaining = [name for name in remaining if name not in reordered]
    changed = [name for name in remaining if not pair.is_kept(name)] if _is_made_from_a(pair) else []
    if reset := [name for name in changed if _was_reset(name, weights)]:
        yield _finding("diff-tensor-replaced", f"{are(reset)} all ones in B, as in a new norm, but not in A.", reset)
    yield from _replaced(pair, [name for name in remaining if name not in reset], weights.distances)


def _finding(
    rule: str, message: str, names: list[str], severity: Severity = "error", hint: str = _CONVERT_AGAIN
) -> Finding:
    return Finding(rule=rule, severity=severity, message=message, hint=hint, tensors=names)


def _is_made_from_a(pair: Pair) -> bool:
    changes = [item.relative_change for item in pair.weights.values() if len(item.shape_a or ()) == 2]
    return 2 * sum(change is not None and change < UNRELATED for change in changes) >= max(len(changes), 1)


def _lost(pair: Pair) -> Iterator[Finding]:
    """Report the tensors that B lacks, but only if B was made from A. Separately trained drafts may differ in them."""
    if not _is_made_from_a(pair):
        return
    extra = {tensor.name for tensor in pair.a.layout.unknown}
    lost = [
        name for name, item in pair.tensors.items() if item.status == "only_a" and "." in name and name not in extra
    ]
    if needed := [name for name in lost if name != EMBEDDING]:
        yield _finding("diff-tensor-lost", f"{are(needed)} in A, but missing from B.", needed)
    if EMBEDDING in lost:
        message = f"{EMBEDDING} is in A, but missing from B, so the engines will use the target's table."
        hint = (
            "No change is needed if A's table is the target's, which `eagle3-spec validate A --target TARGET` checks."
        )
        yield _finding("diff-tensor-lost", message, [EMBEDDING], "warning", hint)


def _moves_on_purpose(pair: Pair, name: str) -> bool:
    """The head's rows move with the vocabulary map, and the blocks of fc with the order of the taps."""
    if name == HEAD:
        return pair.head_follows_map
    one, other = pair.a.from_weights.taps, pair.b.from_weights.taps
    is_reordered = bool(one and other and one != other and ascending(one) == ascending(other))
    row = pair.b.layout.table.get(name)
    return is_reordered and row is not None and (row.has_tap_blocks or row.tap_index is not None)


def _swapped_with(name: str, weights: Weights) -> str | None:
    """Return the name in A of the tensor that B stores under `name`, if it was swapped. Compare only the first rows."""
    stored = weights.b[name]
    others = [other for other, matrix in weights.a.items() if matrix.shape == stored.shape and other != name]
    if not others or not stored.width or not stored.height:
        return None

    def distance_to(matrix: Matrix) -> float:
        unit = math.lcm(matrix.head_rows, stored.head_rows)
        rows = min(max(_SAMPLED_VALUES // (stored.width * unit), 1) * unit, stored.height)
        return distance(stored.rows(0, rows), matrix.rows(0, rows)).relative

    own = distance_to(weights.a[name]) if name in weights.distances else 1.0
    closest, origin = min((distance_to(weights.a[other]), other) for other in others)
    return origin if closest < min(own, 1) * (_SWAPPED_MATRIX if len(stored.shape) > 1 else _SWAPPED_VECTOR) else None


def _has_same_values(name: str, weights: Weights) -> bool:
    """Reading a tensor again is slow, so that is done only if the sums of its squares already agree."""
    one, other, moved = weights.a[name], weights.b[name], weights.distances.get(name)
    is_candidate = _has_same_norm(moved, _NORM_TOLERANCE) if moved else math.prod(one.shape) == math.prod(other.shape)
    return is_candidate and checksum(one) == checksum(other)


def _is_transposed(name: str, weights: Weights) -> bool:
    """Compare the top left corners, which finds a transpose even if the values have also been rounded or tuned."""
    one, other, moved = weights.a[name], weights.b[name], weights.distances.get(name)
    if len(one.shape) != 2 or one.shape != other.shape[::-1] or (moved and moved.relative <= UNRELATED):
        return False
    unit = math.lcm(one.head_rows, other.head_rows)
    side = min(max(_CORNER // unit, 1) * unit, *one.shape)
    if side < 2 or side % unit:
        return False
    return distance(one.rows(0, side)[:, :side].T, other.rows(0, side)[:, :side]).relative < UNRELATED


def _was_reset(name: str, weights: Weights) -> bool:
    """A loader that does not find a norm's key leaves the norm as it was initialised."""
    stored = weights.b[name]
    return len(stored.shape) == 1 and name in weights.distances and bool((stored.rows(0, stored.height) == 1).all())


def _has_same_norm(moved: Distance, tolerance: float) -> bool:
    return math.isfinite(moved.change) and math.isclose(moved.squared_norm, moved.squared_norm_b, rel_tol=tolerance)


def _replaced(pair: Pair, names: list[str], distances: dict[str, Distance]) -> Iterator[Finding]:
    """If most tensors are only rounded, B is a conversion, and any tensor that moved further was damaged by it."""
    if 2 * sum(map(pair.is_kept, pair.weights)) <= len(pair.weights):
        yield from _unrelated(pair, names, distances)
        return
    groups: dict[Severity, list[str]] = {"error": [], "warning": []}
    for name in (name for name in names if name in distances and not pair.is_kept(name)):
        change, moved = pair.weights[name], distances[name]
        is_recast = change.dtype_a != change.dtype_b
        if change.relative_change is None or not (is_recast or moved.relative > UNRELATED):
            continue  # B may be a fine-tune in which the other tensors were frozen
        is_sure = moved.relative > UNRELATED and (is_recast or _has_same_norm(moved, _NORM_TOLERANCE_AFTER_ROUNDING))
        if name == HEAD and "d2t" in pair.tensors and pair.tensors["d2t"].status != "same":
            is_sure = False  # a head may have been trained anew for the new map
        groups["error" if is_sure else "warning"].append(name)
    for severity, group in groups.items():
        if group:
            figure = f"{group[0]} differs by {distances[group[0]].relative:.0%}"
            message = f"Most of B's weights match A's, but {listing(group)} changed by more than rounding: {figure}."
            hint = (
                _CONVERT_AGAIN
                if severity == "error"
                else "This is expected if you fine-tuned only these tensors. Otherwise convert A again."
            )
            yield _finding("diff-tensor-replaced", message, group, severity, hint)


def _unrelated(pair: Pair, names: list[str], distances: dict[str, Distance]) -> Iterator[Finding]:
    """Tuning or pruning leaves a matrix correlated with what it was. Report those that no longer are."""
    matrices = (name for name in names if name in distances and len(pair.weights[name].shape_a or ()) == 2)
    if _is_made_from_a(pair) and (found := [name for name in matrices if distances[name].cosine < _UNCORRELATED]):
        message = f"Most of B's weights are close to A's, but {are(found)} unrelated to A's values."
        hint = "This is expected if you trained these tensors again from scratch. Otherwise convert A again."
        yield _finding("diff-tensor-replaced", message, found, "warning", hint)
