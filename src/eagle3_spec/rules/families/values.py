"""The weights' values."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from eagle3_spec.io.faults import FETCH_AGAIN
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensors.names import WEIGHT_SCALES
from eagle3_spec.spec.tensors.scales import scale_of
from eagle3_spec.spec.tensors.stored import FLOAT16_MAX, FP8, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import are, clip, count, listing, show

if TYPE_CHECKING:
    from eagle3_spec.io.scan import Span
    from eagle3_spec.io.zeros import Zeros

FAMILY = Family("values")
_MAX_SEPARATE_FINDINGS = 4
# Vocabularies are padded to a multiple of 128 for each of up to 8 GPUs. A reduced head's rows all stand for tokens.
_MAX_PADDING_ROWS, _MAX_REDUCED_PADDING_ROWS = 1024, 256
_MAX_UNUSED_SHARE = 0.005
_EARLIER = "Export an earlier checkpoint, and find out what went wrong in training or conversion."


def _index(tensor: StoredTensor, flat: int) -> str:
    strides = (math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    return show([flat // stride % length for stride, length in zip(strides, tensor.shape, strict=True)])


@Rule("non-finite", FAMILY, "error", "values", effect="degrades")
def non_finite(run: Run) -> Iterator[Problem]:
    """No weight is NaN or infinite.

    Why: One such value turns every logit into NaN, and the engines load it unchecked.
    Mend: Export a checkpoint from before training diverged.
    """
    scans = run.scans
    stored = [tensor for tensor in run.draft.tensors.values() if tensor.name in scans]
    affected = [tensor for tensor in stored if not scans[tensor.name].is_finite]
    # A few tensors get a finding each. More than that share one, since they have one cause, such as divergence.
    groups = [affected] if len(affected) > _MAX_SEPARATE_FINDINGS else [[tensor] for tensor in affected]
    for tensor, *others in groups:
        tallies = {"NaN value": scans[tensor.name].nan, "infinite value": scans[tensor.name].infinite}
        found = " and ".join(count(tally.count, noun) for noun, tally in tallies.items() if tally.count)
        first = _index(tensor, min(tally.first for tally in tallies.values() if tally.first is not None))
        message = f"{clip(tensor.name)} holds {found} among {tensor.elements:,}, the first at index {first}."
        if others:
            message += f" {len(others)} more tensors hold such values."
        tensors = [item.name for item in (tensor, *others)]
        yield Problem(message, _EARLIER, tensors=tensors, expected="finite values", actual=found)
    run.need_every_byte()


@Rule("all-zero", FAMILY, "error", "values", effect="degrades")
def all_zero(run: Run) -> Iterator[Problem]:
    """No matrix, norm weight or scale is all zeros.

    Why: Nothing passes through it. It was never trained, or never gathered from a sharded run.
    Mend: Export again with the full weights.
    """
    layout = run.draft.layout
    rows = [row for row in layout.table.values() if row.used and row.kind in ("matrix", "norm")]
    needed = [layout.tensors[row.name] for row in rows if row.name in layout.tensors]
    needed += [
        scale for scale in layout.scales.values() if scale.name.endswith((*WEIGHT_SCALES, "scale_2", "input_scale"))
    ]
    zeroed = {name for name, scan in run.scans.items() if scan.all_zero}
    if dead := [tensor.name for tensor in needed if tensor.elements and tensor.name in zeroed]:
        hint = "Export again, and check that the weights were trained and gathered from every rank."
        yield Problem(f"{are(dead)} all zeros.", hint, tensors=dead, expected="trained values", actual="all zeros")
    run.need_every_byte()


@Rule("zero-stretch", FAMILY, "error", "values", effect="degrades")
def zero_stretch(run: Run) -> Iterator[Problem]:
    """No weight has a zero row, a zero column or a run of 128 zeros. Padding in the embedding table or head is allowed.

    Why: Training leaves no such zeros. They come from a shard that was never gathered, or from a broken copy.
    Mend: Download or export the draft again. If whole units were pruned on purpose, ignore this rule.
    """
    layout, hint = run.draft.layout, "Download or export it again, and check that every rank's shard was gathered."
    scales = {tensor.name: scale_of(layout, name) for name, tensor in layout.tensors.items() if tensor.dtype in FP8}
    for weight in run.weights_of_kind("matrix", "norm"):
        scale = weight.scales[0] if weight.scales else scales.get(weight.name)
        parts = [weight, scale] if scale and len(scale.shape) == 2 and scale.name in run.scans else [weight]
        for tensor in takewhile(lambda part: not run.scans[part.name].all_zero, parts):
            if found := _describe_zeros(_damage(run, weight, tensor), tensor):
                yield Problem(f"{tensor.name} {found}.", hint, tensors=[tensor.name], expected="trained values")
                break
    run.need_every_byte()


def _damage(run: Run, weight: StoredTensor, tensor: StoredTensor) -> "Zeros":
    """The zeros in a weight or in its scale that are no padding."""
    from eagle3_spec.io.zeros import find_zeros  # numpy is slow to import

    layout = run.draft.layout
    zeros = find_zeros(run.draft.source, tensor, run.scans[tensor.name], is_scale=tensor is not weight)
    if (is_head := weight == layout.tensors.get(HEAD)) or weight == layout.tensors.get(EMBEDDING):
        return replace(zeros, rows=_without_padding(zeros.rows, tensor, is_head and layout.spec.reduced))
    return zeros


def _without_padding(rows: list["Span"], tensor: StoredTensor, is_reduced: bool) -> list["Span"]:
    """A table may end in padding, and have zero rows for a few unused tokens. A reduced one has only a pad token."""
    height, most = tensor.shape[0], _MAX_REDUCED_PADDING_ROWS if is_reduced else _MAX_PADDING_ROWS
    if rows and rows[-1][1] == height and _length(rows[-1:]) <= min(most, height // 4):
        rows = rows[:-1]
    return rows if _length(rows) > (1 if is_reduced else max(height * _MAX_UNUSED_SHARE, 1)) else []


def _length(spans: list["Span"]) -> int:
    return sum(stop - start for start, stop in spans)


def _describe_zeros(zeros: "Zeros", tensor: StoredTensor) -> str:
    parts = []
    if zeros.runs:
        runs, first = count(len(zeros.runs), "long run"), _index(tensor, zeros.runs[0][0])
        parts.append(f"has {_amount(zeros.runs, 'zero', tensor.elements)} in {runs}, starting at index {first}")
    edges = [edge for run in zeros.runs for edge in run]  # a place is inside a run after an odd number of these
    rows = [span for span in zeros.rows if bisect_right(edges, span[0] * tensor.shape[-1]) % 2 == 0]
    for noun, spans, axis in (("row", rows, 0), ("column", zeros.columns, -1)):
        if spans:
            places = listing((f"{start} to {stop - 1}" if stop > start + 1 else start for start, stop in spans), 3)
            parts.append(f"has {_amount(spans, f'zero {noun}', tensor.shape[axis])}: {places}")
    return ", and ".join(parts)


def _amount(spans: list["Span"], noun: str, total: int) -> str:
    return f"{count(_length(spans), noun)} ({100 * _length(spans) / total:.3g}% of it)"


@Rule("float16-overflow", FAMILY, "warning", "values")
def float16_overflow(run: Run) -> Iterator[Problem]:
    """No weight is too large for float16. Where the config's dtype is float16, that is an error.

    Why: Such a value becomes infinite when the engine casts the draft, and trained weights are far smaller.
    Mend: Check the training run. Otherwise serve in bfloat16.
    """
    layout, scans = run.draft.layout, run.scans
    if large := [item for item in layout.tensors.values() if item.name in scans and scans[item.name].large.count]:
        tally, names = scans[large[0].name].large, [tensor.name for tensor in large]
        found, first = f"{count(tally.count, 'value')} beyond ±{FLOAT16_MAX}", _index(large[0], tally.first or 0)
        message = f"{clip(large[0].name)} holds {found}, the first at index {first}. That overflows float16."
        hint = "Check whether training diverged. If not, state and serve bfloat16."
        problem = Problem(message, hint, tensors=names, expected=f"values within ±{FLOAT16_MAX}", actual=found)
        yield replace(problem, severity="error", effect="degrades") if layout.spec.dtype == "float16" else problem
    run.need_every_byte()


@Rule("file-checksum", FAMILY, "error", "values", effect="degrades", also_in=("files",))
def file_checksum(run: Run) -> Iterator[Problem]:
    """In a .bin file, each tensor's bytes match the checksum stored with them. safetensors has none.

    Why: torch.load does not look at the checksums, so damaged weights load without a word.
    Mend: Download or export the file again.
    """
    run.need_every_file()
    assert run.draft.weights is not None
    if damaged := [item.storage for item in run.draft.weights.checksums if not item.matches(run.draft.source)]:
        names = [storage.name for storage in damaged]
        message = f"{damaged[0].file} is damaged: the checksum fails for {listing(names)}."
        yield Problem(message, FETCH_AGAIN, tensors=names)
