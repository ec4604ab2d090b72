"""Distinguish the zeros in a damaged weight from those of padding and pruning."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from eagle3_spec.io.arrays import spread
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.families.values import FAMILY, element_index
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.scales import scale_of
from eagle3_spec.spec.tensors.stored import FP8, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, unfused
from eagle3_spec.wording import count, listing

if TYPE_CHECKING:
    from eagle3_spec.io.scan import Span
    from eagle3_spec.io.zeros import Zeros

# Vocabularies are padded to a multiple of 128 for each of up to 8 GPUs. A reduced head's rows all stand for tokens.
_MAX_PADDING_ROWS, _MAX_REDUCED_PADDING_ROWS = 1024, 256
_MAX_UNUSED_SHARE = 0.005
_MAX_WARNING_SHARE = 0.03
# Values below this can round to zero in float16, or in a block of a GGUF.
_NEARLY_ZERO = 1e-5
_MAX_COMPARED_ROWS = 512
# A shard that was never gathered leaves at least this share of the rows or the columns zero, side by side.
_SMALLEST_SHARD = 1 / 8
_MIN_PRUNED_SHARE = 0.05
_MAX_ISOLATED_UNITS_SHARE = 0.05
_MIN_RUN_OF_UNITS = 4
_DAMAGE_HINT = (
    "Download or export it again, and check that every rank's shard was gathered. "
    "If the zeros are intended, add --ignore zero-stretch."
)


@Rule("zero-stretch", FAMILY, "error", "values", effect="degrades")
def zero_stretch(run: Run) -> Iterator[Problem]:
    """No weight has a zero row, a zero column or a run of 128 zeros, unless padding or pruning explains them.

    The rule only warns if the zeros could be pruned units of the MLP, or rows of unused tokens that cannot be checked
    without the target's weights.

    Why: Training leaves no such zeros. They come from a shard that was never gathered, or from a broken copy.
    Fix: Download or export the draft again. If the zeros are meant to be there, ignore this rule.
    """
    found = _find_all(run)
    removed_units = _removed_units(run, found)
    for name, (tensor, zeros) in found.items():
        if tensor == run.draft.layout.tensors[name]:
            zeros = _without_pruning(run, tensor, zeros)
        if ".self_attn." in name:
            zeros = _without_removed_heads(run, name, zeros, found)
        if name in (HEAD, EMBEDDING):
            problem = _table_problem(run, name, tensor, zeros)
        else:
            problem = _layer_problem(run, name, tensor, _without_removed_units(run, name, zeros, removed_units))
        if problem:
            yield problem
    run.need_every_byte()


def _find_all(run: Run) -> dict[str, tuple[StoredTensor, "Zeros"]]:
    """Map each weight that has zero stretches to (tensor, zeros). Check its values first, then its scales."""
    from eagle3_spec.io.zeros import find_zeros  # numpy is slow to import

    layout, found = run.draft.layout, {}
    names = {tensor.name: name for name, tensor in layout.tensors.items()}
    for weight in run.weights_of_kind("matrix", "norm"):
        scale = scale_of(layout, names[weight.name]) if weight.dtype in FP8 else next(iter(weight.scales), None)
        parts = [weight, scale] if scale and len(scale.shape) == 2 and scale.name in run.scans else [weight]
        for tensor in takewhile(lambda part: not run.scans[part.name].all_zero, parts):
            if zeros := find_zeros(run.draft.source, tensor, run.scans[tensor.name], is_scale=tensor is not weight):
                found[names[weight.name]] = tensor, zeros
                break
    return found


def _without_pruning(run: Run, tensor: StoredTensor, zeros: "Zeros") -> "Zeros":
    """Pruning by magnitude can empty the weakest rows and columns. Then only a stretch as large as a shard counts."""
    if len(tensor.shape) != 2 or not _is_pruned_by_magnitude(run, tensor, zeros):
        return zeros
    rows, columns = tensor.shape
    runs = _large(zeros.runs, tensor.elements)
    return replace(zeros, rows=_large(zeros.rows, rows), columns=_large(zeros.columns, columns), runs=runs)


def _is_pruned_by_magnitude(run: Run, tensor: StoredTensor, zeros: "Zeros") -> bool:
    from eagle3_spec.io.samples import MIN_DENSITY  # numpy is slow to import
    from eagle3_spec.io.zeros import zero_shares

    shares = sorted(zero_shares(run.draft.source, tensor, zeros))
    if tensor.block:  # the scan finds only all-zero blocks, so count the single zeros in the unpacked sample
        sample = run.samples.get(tensor.name)
        nonzero_share = len(shares) / tensor.shape[0] * (1 - _length(zeros.columns) / tensor.shape[1])
        return sample is not None and sample.density < MIN_DENSITY * nonzero_share
    # Pruning such as 2:4 keeps the same share of every row, so it never empties one.
    is_uneven = bool(shares) and shares[len(shares) // 10] != shares[-1 - len(shares) // 10]
    return is_uneven and shares[len(shares) // 2] >= _MIN_PRUNED_SHARE


def _large(spans: list["Span"], total: int) -> list["Span"]:
    return [(start, stop) for start, stop in spans if stop - start >= _SMALLEST_SHARD * total]


def _zero_rows_by_matrix(run: Run, name: str, zeros: "Zeros") -> dict[str, set[int]]:
    """The zero rows of each matrix in this tensor. A fused tensor holds several."""
    rows, parts = _indices(zeros.rows), unfused(run.draft.layout.spec, name, run.draft.layout.table[name].shape[0])
    return {part: {row - own.start for row in rows if row in own} for part, own in parts}


def _removed_units(run: Run, found: dict[str, tuple[StoredTensor, "Zeros"]]) -> dict[int | None, set[int]]:
    """For each layer, the units of its MLP that were pruned or are padding: their gate and up rows are both zero."""
    in_mlp = (_zero_rows_by_matrix(run, name, zeros) for name, (_, zeros) in found.items() if ".mlp." in name)
    zero_rows = {part: rows for matrices in in_mlp for part, rows in matrices.items()}
    width, removed = run.draft.layout.spec.intermediate_size, {}
    for layer in {layer_of(name) for name in zero_rows}:
        gate, up = (zero_rows.get(f"layers.{layer}.mlp.{part}_proj.weight", set()) for part in ("gate", "up"))
        spans = _as_spans(gate & up)
        # Padding stands at the end and is less than half. Any other long stretch may be a shard that was lost.
        padding = [(start, stop) for start, stop in spans if stop == width and 2 * start > width]
        lost = [span for span in _large(spans, width) if span not in padding]
        removed[layer] = _indices(spans) - _indices(lost)
    return removed


def _without_removed_units(run: Run, name: str, zeros: "Zeros", removed: dict[int | None, set[int]]) -> "Zeros":
    units, width = removed.get(layer_of(name), set()), run.draft.layout.spec.intermediate_size
    if ".mlp." not in name or not units:
        return zeros
    if not name.endswith("down_proj.weight"):
        return replace(zeros, rows=_as_spans({row for row in _indices(zeros.rows) if row % width not in units}))
    return replace(zeros, columns=_as_spans(_indices(zeros.columns) - units))


def _without_removed_heads(
    run: Run, name: str, zeros: "Zeros", found: dict[str, tuple[StoredTensor, "Zeros"]]
) -> "Zeros":
    """An attention head was pruned if all its rows of q_proj and all its columns of o_proj are zero."""
    spec, prefix = run.draft.layout.spec, f"layers.{layer_of(name)}.self_attn."
    query, output = (found.get(f"{prefix}{part}_proj.weight") for part in "qo")
    if not query or not output:
        return zeros
    in_both, size = _indices(query[1].rows) & _indices(output[1].columns), spec.head_dim
    heads = {head for head in range(spec.num_attention_heads) if in_both >= {*range(head * size, (head + 1) * size)}}
    heads -= _indices(_large(_as_spans(heads), spec.num_attention_heads))  # so many in a row may be a lost shard
    removed = {index for index in in_both if index // size in heads}
    if name.endswith("o_proj.weight"):
        return replace(zeros, columns=_as_spans(_indices(zeros.columns) - removed))
    has_rows_for_each_head = name.endswith("q_proj.weight") or spec.num_key_value_heads == spec.num_attention_heads
    return replace(zeros, rows=_as_spans(_indices(zeros.rows) - removed)) if has_rows_for_each_head else zeros


def _layer_problem(run: Run, name: str, tensor: StoredTensor, zeros: "Zeros") -> Problem | None:
    if not (description := _describe(zeros, tensor)):
        return None
    units, others = (zeros.columns, zeros.rows) if name.endswith("down_proj.weight") else (zeros.rows, zeros.columns)
    are_isolated = all(stop - start < _MIN_RUN_OF_UNITS for start, stop in units) and not others and not zeros.runs
    if (
        ".mlp." in name
        and are_isolated
        and _length(units) <= _MAX_ISOLATED_UNITS_SHARE * run.draft.layout.spec.intermediate_size
    ):
        hint = "No change is needed if you pruned those units of the MLP. Otherwise download or export the draft again."
        return Problem(description, hint, tensors=[tensor.name], severity="warning")
    return Problem(description, _DAMAGE_HINT, tensors=[tensor.name], expected="trained values")


def _table_problem(run: Run, name: str, tensor: StoredTensor, zeros: "Zeros") -> Problem | None:
    """The embedding table and the head may end in padding, and may have zero rows for tokens that are never used."""
    is_reduced, height = name == HEAD and run.draft.layout.spec.reduced, tensor.shape[0]
    rows, most = zeros.rows, _MAX_REDUCED_PADDING_ROWS if is_reduced else _MAX_PADDING_ROWS
    if rows and rows[-1][1] == height and _length(rows[-1:]) <= min(most, height // 4):
        rows = rows[:-1]
    are_few = _length(rows) <= (1 if is_reduced else max(height * _MAX_UNUSED_SHARE, 1))
    are_unused = are_few or _are_zero_in_target(run, name, sorted(_indices(rows)))
    if not (description := _describe(replace(zeros, rows=[] if are_unused else rows), tensor)):
        return None
    may_be_unused = are_unused is None and not is_reduced and _length(rows) <= _MAX_WARNING_SHARE * height
    if may_be_unused and not zeros.columns and not zeros.runs:
        hint = (
            "Some targets have such rows for unused tokens. To compare them, give the target's weights with --target."
        )
        return Problem(description, hint, tensors=[tensor.name], severity="warning")
    return Problem(description, _DAMAGE_HINT, tensors=[tensor.name], expected="trained values")


def _are_zero_in_target(run: Run, name: str, rows: list[int]) -> bool | None:
    """Whether the target's rows for the same tokens are nearly zero too. None if they are not at hand."""
    from eagle3_spec.io.samples import read_rows  # numpy is slow to import

    draft = run.draft
    if draft.target_files is None or (table := draft.target_files.table(name)) is None:
        return None
    sampled = [rows[index] for index in spread(len(rows), _MAX_COMPARED_ROWS)]
    mapped = draft.proposed_tokens if name == HEAD else []
    tokens = [mapped[row] if row < len(mapped) else row for row in sampled]
    if not 0 <= min(tokens) <= max(tokens) < table.shape[0]:
        return None
    return bool(abs(read_rows(draft.target_files.location.source, table, tokens)).max() < _NEARLY_ZERO)


def _describe(zeros: "Zeros", tensor: StoredTensor) -> str | None:
    parts = []
    if zeros.runs:
        runs, first = count(len(zeros.runs), "long run"), element_index(tensor, zeros.runs[0][0])
        parts.append(f"has {_amount(zeros.runs, 'zero', tensor.elements)} in {runs}, starting at index {first}")
    edges = [edge for run in zeros.runs for edge in run]  # a place is inside a run after an odd number of these
    rows = [span for span in zeros.rows if bisect_right(edges, span[0] * tensor.shape[-1]) % 2 == 0]
    for noun, spans, axis in (("row", rows, 0), ("column", zeros.columns, -1)):
        if spans:
            places = listing((f"{start} to {stop - 1}" if stop > start + 1 else start for start, stop in spans), 3)
            parts.append(f"has {_amount(spans, f'zero {noun}', tensor.shape[axis])}: {places}")
    return f"{tensor.name} {', and '.join(parts)}." if parts else None


def _amount(spans: list["Span"], noun: str, total: int) -> str:
    return f"{count(_length(spans), noun)} ({100 * _length(spans) / total:.3g}% of it)"


def _length(spans: list["Span"]) -> int:
    return sum(stop - start for start, stop in spans)


def _indices(spans: list["Span"]) -> set[int]:
    return {index for start, stop in spans for index in range(start, stop)}


def _as_spans(indices: set[int]) -> list["Span"]:
    starts = sorted(index for index in indices if index - 1 not in indices)
    stops = sorted(index + 1 for index in indices if index + 1 not in indices)
    return list(zip(starts, stops, strict=True))
