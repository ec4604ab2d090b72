"""The rule that finds stretches of zeros in damaged weights, and tells them apart from padding and pruning.

- A stretch is an all-zero row, an all-zero column, or a long sequence of zeros that starts or stops partway through a
  row. `Zeros.runs` lists the last kind.
- A span is a (start, stop) range of indices.
- An MLP unit is one of an MLP's neurons: a row of gate_proj, the same row of up_proj, and a column of down_proj.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from eagle3_spec.io.arrays import spread
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.families.values import FAMILY, element_index
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.spec.tensor_names import layer_of
from eagle3_spec.spec.tensors.schemes import scale_of
from eagle3_spec.spec.tensors.stored import FP8, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, unfused
from eagle3_spec.wording import count, listing

if TYPE_CHECKING:
    from eagle3_spec.io.scan import Span
    from eagle3_spec.io.zeros import Zeros

# Vocabularies are padded to a multiple of 128 for each of up to 8 GPUs. A reduced lm_head has less padding, if any.
_MAX_PADDING_ROWS = 1024
_MAX_REDUCED_PADDING_ROWS = 256
# Up to this share of a vocabulary's rows may be zero because their tokens are unused.
_MAX_UNUSED_SHARE = 0.005
# If the target's weights are not available, zero rows up to this share give a warning instead of an error.
_MAX_WARNING_SHARE = 0.03
# Values below this can round to zero in float16, or in a block of a GGUF.
_NEARLY_ZERO = 1e-5
_MAX_COMPARED_ROWS = 512
# A shard that was never gathered leaves at least this share of consecutive rows or columns zero.
_SMALLEST_SHARD = 1 / 8
# A matrix counts as pruned if at least this share of a typical row is zero.
_MIN_PRUNED_SHARE = 0.05
# All-zero MLP units in one matrix give a warning instead of an error if they stay within both of these limits.
_MAX_ISOLATED_UNITS_SHARE = 0.05
_MAX_ADJACENT_UNITS = 3
_DAMAGE_HINT = (
    "Download or export the draft again, and check that every rank's shard was gathered. "
    "If the zeros are intended, add --ignore zero-stretch."
)


class _TensorZeros(NamedTuple):
    tensor: StoredTensor
    """The tensor that contains the zeros: the weight itself, or its quantisation scale."""
    zeros: "Zeros"


@Rule("zero-stretch", FAMILY, "error", "values", effect="degrades")
def zero_stretch(run: Run) -> Iterator[Problem]:
    """Checks that no weight has a zero row, a zero column or 128 consecutive zeros.

    Zeros that padding or pruning explains are allowed. The finding is only a warning if the zeros could be pruned MLP
    units, or rows for unused tokens that cannot be checked without the target's weights.

    Why: Training does not produce such zeros. They come from a shard that was never gathered, or from a broken copy.
    Fix: Download or export the draft again. If the zeros are intended, ignore this rule.
    """
    by_weight = _find_zeros_in_weights(run)
    removed_units = _removed_units(run, by_weight)
    for name, (tensor, zeros) in by_weight.items():
        if tensor == run.draft.layout.tensors[name]:  # the zeros are in the weight itself, not in its scale
            zeros = _without_pruning(run, tensor, zeros)
        if ".self_attn." in name:
            zeros = _without_removed_heads(run, name, zeros, by_weight)
        if name in (HEAD, EMBEDDING):
            problem = _vocab_problem(run, name, tensor, zeros)
        else:
            problem = _layer_problem(run, name, tensor, _without_removed_units(run, name, zeros, removed_units))
        if problem:
            yield problem
    run.require_intact_files()


def _find_zeros_in_weights(run: Run) -> dict[str, _TensorZeros]:
    """Return the zero stretches of each weight that has any. If its values have none, look at its scale."""
    from eagle3_spec.io.zeros import find_zeros  # numpy is slow to import

    layout = run.draft.layout
    canonical_names = {tensor.name: name for name, tensor in layout.tensors.items()}
    by_weight = {}
    # In a bias or in a matrix of one row, a single zero would be a whole column.
    extra_matrices = [weight for weight in run.weights_of_kind("extra") if 1 < weight.shape[0] < weight.elements]
    for weight in [*run.weights_of_kind("matrix", "norm"), *extra_matrices]:
        name = canonical_names[weight.name]
        scale = scale_of(layout, name) if weight.dtype in FP8 else next(iter(weight.scales), None)
        tensors = [weight, scale] if scale and len(scale.shape) == 2 and scale.name in run.scans else [weight]
        for tensor in tensors:
            if run.scans[tensor.name].all_zero:  # the rule `all-zero` reports it
                break
            if zeros := find_zeros(run.draft.source, tensor, run.scans[tensor.name], is_scale=tensor is not weight):
                by_weight[name] = _TensorZeros(tensor, zeros)
                break
    return by_weight


def _without_pruning(run: Run, tensor: StoredTensor, zeros: "Zeros") -> "Zeros":
    """Keep only shard-sized stretches if the matrix was pruned by magnitude, which can zero whole rows and columns."""
    if len(tensor.shape) != 2 or not _is_pruned_by_magnitude(run, tensor, zeros):
        return zeros
    height, width = tensor.shape
    return replace(
        zeros,
        rows=_shard_sized(zeros.rows, height),
        columns=_shard_sized(zeros.columns, width),
        runs=_shard_sized(zeros.runs, tensor.elements),
    )


def _is_pruned_by_magnitude(run: Run, tensor: StoredTensor, zeros: "Zeros") -> bool:
    from eagle3_spec.io.samples import MIN_DENSITY  # numpy is slow to import
    from eagle3_spec.io.zeros import zero_shares

    row_shares: list[float] = sorted(zero_shares(run.draft.source, tensor, zeros))  # for each row that is not all zero
    if tensor.block:  # the scan finds only all-zero blocks, so count the single zeros in the unpacked sample
        sample = run.samples.get(tensor.name)
        nonzero_rows = len(row_shares) / tensor.shape[0]
        nonzero_columns = 1 - _total_length(zeros.columns) / tensor.shape[1]
        return sample is not None and sample.density < MIN_DENSITY * (nonzero_rows * nonzero_columns)
    if not row_shares:
        return False
    # Structured pruning such as 2:4 zeroes the same share of every row, so it cannot explain a zero row.
    decile = len(row_shares) // 10
    rows_differ = row_shares[decile] != row_shares[-1 - decile]
    return rows_differ and row_shares[len(row_shares) // 2] >= _MIN_PRUNED_SHARE


def _removed_units(run: Run, by_weight: dict[str, _TensorZeros]) -> dict[int | None, set[int]]:
    """Return each layer's MLP units that were pruned or are padding. Their gate_proj and up_proj rows are both zero."""
    layout = run.draft.layout
    zero_rows = {}  # by the name of each MLP matrix, after splitting any fused tensor
    for name, (_, zeros) in by_weight.items():
        if ".mlp." in name:
            rows = _indices(zeros.rows)
            for matrix, row_range in unfused(layout.spec, name, layout.table[name].shape[0]):
                zero_rows[matrix] = {row - row_range.start for row in rows if row in row_range}
    unit_count = layout.spec.intermediate_size
    removed = {}
    for layer in {layer_of(name) for name in zero_rows}:
        gate, up = (zero_rows.get(f"layers.{layer}.mlp.{part}_proj.weight", set()) for part in ("gate", "up"))
        spans = _as_spans(gate & up)
        # Padding is at the end, and covers less than half of the units. Any other long span may be a lost shard.
        padding = [(start, stop) for start, stop in spans if stop == unit_count and 2 * start > unit_count]
        lost_shards = [span for span in _shard_sized(spans, unit_count) if span not in padding]
        removed[layer] = _indices(spans) - _indices(lost_shards)
    return removed


def _without_removed_units(run: Run, name: str, zeros: "Zeros", removed: dict[int | None, set[int]]) -> "Zeros":
    """Leave out the zeros that belong to pruned or padding MLP units."""
    units = removed.get(layer_of(name), set())
    if ".mlp." not in name or not units:
        return zeros
    if name.endswith("down_proj.weight"):
        return replace(zeros, columns=_as_spans(_indices(zeros.columns) - units))
    unit_count = run.draft.layout.spec.intermediate_size  # a fused gate_up_proj has two rows for each unit
    return replace(zeros, rows=_as_spans({row for row in _indices(zeros.rows) if row % unit_count not in units}))


def _without_removed_heads(run: Run, name: str, zeros: "Zeros", by_weight: dict[str, _TensorZeros]) -> "Zeros":
    """Leave out the zeros of pruned attention heads, whose q_proj rows and o_proj columns are all zero."""
    query, output = (by_weight.get(f"layers.{layer_of(name)}.self_attn.{part}_proj.weight") for part in "qo")
    if not query or not output:
        return zeros
    spec = run.draft.layout.spec
    head_count = spec.num_attention_heads
    head_dim = spec.head_dim
    zero_in_both = _indices(query.zeros.rows) & _indices(output.zeros.columns)
    heads = {head for head in range(head_count) if zero_in_both >= {*range(head * head_dim, (head + 1) * head_dim)}}
    heads -= _indices(_shard_sized(_as_spans(heads), head_count))  # many consecutive heads may be a lost shard
    removed = {index for index in zero_in_both if index // head_dim in heads}
    if name.endswith("o_proj.weight"):
        return replace(zeros, columns=_as_spans(_indices(zeros.columns) - removed))
    has_rows_for_each_head = name.endswith("q_proj.weight") or spec.num_key_value_heads == head_count
    return replace(zeros, rows=_as_spans(_indices(zeros.rows) - removed)) if has_rows_for_each_head else zeros


def _layer_problem(run: Run, name: str, tensor: StoredTensor, zeros: "Zeros") -> Problem | None:
    """Report the remaining zeros in any weight other than the embedding table and lm_head."""
    if not (message := _describe(zeros, tensor)):
        return None
    is_down_proj = name.endswith("down_proj.weight")
    units = zeros.columns if is_down_proj else zeros.rows
    has_other_zeros = zeros.runs or (zeros.rows if is_down_proj else zeros.columns)
    are_isolated = all(stop - start <= _MAX_ADJACENT_UNITS for start, stop in units)
    are_few = _total_length(units) <= _MAX_ISOLATED_UNITS_SHARE * run.draft.layout.spec.intermediate_size
    if ".mlp." in name and are_isolated and are_few and not has_other_zeros:
        hint = "Download or export the draft again, unless you pruned these units of the MLP."
        return Problem(message, hint, tensors=[tensor.name], severity="warning")
    return Problem(message, _DAMAGE_HINT, tensors=[tensor.name], expected="trained values")


def _vocab_problem(run: Run, name: str, tensor: StoredTensor, zeros: "Zeros") -> Problem | None:
    """Report zeros in the embedding table or lm_head. Padding at the end and rows for unused tokens are allowed."""
    is_reduced = name == HEAD and run.draft.layout.spec.has_reduced_vocab
    height = tensor.shape[0]
    max_padding = min(_MAX_REDUCED_PADDING_ROWS if is_reduced else _MAX_PADDING_ROWS, height // 4)
    rows = zeros.rows
    if rows and rows[-1][1] == height and _total_length(rows[-1:]) <= max_padding:
        rows = rows[:-1]
    max_unused = 1 if is_reduced else max(height * _MAX_UNUSED_SHARE, 1)
    # None means that only the target's weights could tell, and they are not available.
    are_unused = _total_length(rows) <= max_unused or _are_zero_in_target(run, name, sorted(_indices(rows)))
    if not (message := _describe(replace(zeros, rows=[] if are_unused else rows), tensor)):
        return None
    may_be_unused = are_unused is None and not is_reduced and _total_length(rows) <= _MAX_WARNING_SHARE * height
    if may_be_unused and not zeros.columns and not zeros.runs:
        hint = "Add --target with the target's weights to check whether these rows belong to unused tokens."
        return Problem(message, hint, tensors=[tensor.name], severity="warning")
    return Problem(message, _DAMAGE_HINT, tensors=[tensor.name], expected="trained values")


def _are_zero_in_target(run: Run, name: str, rows: list[int]) -> bool | None:
    """Return whether the target's rows for the same tokens are nearly zero too, or None if they are not available."""
    from eagle3_spec.io.samples import read_rows  # numpy is slow to import

    draft = run.draft
    if draft.target_files is None or (table := draft.target_files.shared_tensor(name)) is None:
        return None
    sampled_rows = [rows[index] for index in spread(len(rows), _MAX_COMPARED_ROWS)]
    token_of_row = draft.proposed_tokens if name == HEAD else []
    tokens = [token_of_row[row] if row < len(token_of_row) else row for row in sampled_rows]
    if not 0 <= min(tokens) <= max(tokens) < table.shape[0]:
        return None
    return bool(abs(read_rows(draft.target_files.location.source, table, tokens)).max() < _NEARLY_ZERO)


def _describe(zeros: "Zeros", tensor: StoredTensor) -> str | None:
    """Return a sentence that says where the zeros are, or None if there are none."""
    clauses = []
    if zeros.runs:
        amount = _amount(zeros.runs, "zero", tensor.elements)
        start_index = element_index(tensor, zeros.runs[0][0])
        clauses.append(f"has {amount} in {count(len(zeros.runs), 'long run')}, starting at index {start_index}")
    # Skip the rows that a run already covers. A row is inside a run if an odd number of run edges come before it.
    run_edges = [edge for span in zeros.runs for edge in span]
    rows = [span for span in zeros.rows if bisect_right(run_edges, span[0] * tensor.shape[-1]) % 2 == 0]
    for noun, spans, axis in (("row", rows, 0), ("column", zeros.columns, -1)):
        if spans:
            ranges = listing((f"{start} to {stop - 1}" if stop > start + 1 else start for start, stop in spans), 3)
            label = noun if _total_length(spans) == 1 else f"{noun}s"
            clauses.append(f"has {_amount(spans, f'zero {noun}', tensor.shape[axis])}: {label} {ranges}")
    return f"{tensor.name} {', and '.join(clauses)}." if clauses else None


def _amount(spans: list["Span"], noun: str, total: int) -> str:
    return f"{count(_total_length(spans), noun)} ({100 * _total_length(spans) / total:.3g}% of the tensor)"


def _shard_sized(spans: list["Span"], total: int) -> list["Span"]:
    """Return the spans that are long enough to be a lost shard."""
    return [(start, stop) for start, stop in spans if stop - start >= _SMALLEST_SHARD * total]


def _total_length(spans: list["Span"]) -> int:
    return sum(stop - start for start, stop in spans)


def _indices(spans: list["Span"]) -> set[int]:
    return {index for start, stop in spans for index in range(start, stop)}


def _as_spans(indices: set[int]) -> list["Span"]:
    starts = sorted(index for index in indices if index - 1 not in indices)
    stops = sorted(index + 1 for index in indices if index + 1 not in indices)
    return list(zip(starts, stops, strict=True))
