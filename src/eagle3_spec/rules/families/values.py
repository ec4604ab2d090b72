"""The weights' values."""

import math
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.io.faults import FETCH_AGAIN
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES
from eagle3_spec.spec.tensors.stored import FLOAT16_MAX, StoredTensor
from eagle3_spec.wording import are, clip, count, listing, show

FAMILY = Family("values")
_MAX_SEPARATE_FINDINGS = 4
_EARLIER = "Export an earlier checkpoint, and find out what went wrong in training or conversion."


def element_index(tensor: StoredTensor, flat: int) -> str:
    strides = (math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    return show([flat // stride % length for stride, length in zip(strides, tensor.shape, strict=True)])


@Rule("non-finite", FAMILY, "error", "values", effect="degrades")
def non_finite(run: Run) -> Iterator[Problem]:
    """No weight is NaN or infinite.

    Why: One such value turns every logit into NaN, and the engines load it unchecked.
    Fix: Export a checkpoint from before training diverged.
    """
    scans = run.scans
    stored = [tensor for tensor in run.draft.tensors.values() if tensor.name in scans]
    affected = [tensor for tensor in stored if not scans[tensor.name].is_finite]
    # A few tensors get a finding each. More than that share one, since they have one cause, such as divergence.
    groups = [affected] if len(affected) > _MAX_SEPARATE_FINDINGS else [[tensor] for tensor in affected]
    for tensor, *others in groups:
        tallies = {"NaN value": scans[tensor.name].nan, "infinite value": scans[tensor.name].infinite}
        found = " and ".join(count(tally.count, noun) for noun, tally in tallies.items() if tally.count)
        first = element_index(tensor, min(tally.first for tally in tallies.values() if tally.first is not None))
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
    Fix: Export again with the full weights.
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


@Rule("float16-overflow", FAMILY, "warning", "values")
def float16_overflow(run: Run) -> Iterator[Problem]:
    """No weight is too large for float16. Where the config's dtype is float16, that is an error.

    Why: Such a value becomes infinite when the engine casts the draft, and trained weights are far smaller.
    Fix: Check the training run. Otherwise serve in bfloat16.
    """
    layout, scans = run.draft.layout, run.scans
    if large := [item for item in layout.tensors.values() if item.name in scans and scans[item.name].large.count]:
        tally, names = scans[large[0].name].large, [tensor.name for tensor in large]
        found, first = f"{count(tally.count, 'value')} beyond ±{FLOAT16_MAX}", element_index(large[0], tally.first or 0)
        message = f"{clip(large[0].name)} holds {found}, the first at index {first}. That overflows float16."
        hint = "Check whether training diverged. If not, state and serve bfloat16."
        problem = Problem(message, hint, tensors=names, expected=f"values within ±{FLOAT16_MAX}", actual=found)
        yield replace(problem, severity="error", effect="degrades") if layout.spec.dtype == "float16" else problem
    run.need_every_byte()


@Rule("file-checksum", FAMILY, "error", "values", effect="degrades", also_in=("files",))
def file_checksum(run: Run) -> Iterator[Problem]:
    """In a .bin file, each tensor's bytes match the checksum stored with them. safetensors has none.

    Why: torch.load does not look at the checksums, so damaged weights load without a word.
    Fix: Download or export the file again.
    """
    run.need_every_file()
    assert run.draft.weights is not None
    if damaged := [item.storage for item in run.draft.weights.checksums if not item.matches(run.draft.source)]:
        names = [storage.name for storage in damaged]
        message = f"{damaged[0].file} is damaged: the checksum fails for {listing(names)}."
        yield Problem(message, FETCH_AGAIN, tensors=names)
