"""The basic rules about the weights' values. zeros.py, plausibility.py and head.py add to the same family."""

import math
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.io.faults import FETCH_AGAIN
from eagle3_spec.rules.context import Run
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.tensor_names import WEIGHT_SCALES
from eagle3_spec.spec.tensors.stored import FLOAT16_MAX, StoredTensor
from eagle3_spec.wording import clip, count, listing, names_are, show

FAMILY = Family("values")
_MAX_SEPARATE_FINDINGS = 4


def element_index(tensor: StoredTensor, flat_index: int) -> str:
    """Format a position in the flattened tensor as an index, such as "[3, 5]"."""
    strides = (math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    return show([flat_index // stride % length for stride, length in zip(strides, tensor.shape, strict=True)])


@Rule("non-finite", FAMILY, "error", "values", effect="degrades")
def non_finite(run: Run) -> Iterator[Problem]:
    """Checks that no weight is NaN or infinite.

    Why: A single such value can turn every logit into NaN, and the engines do not check for it.
    Fix: Export a checkpoint from before training diverged.
    """
    scans = run.scans
    scanned = [tensor for tensor in run.draft.tensors.values() if tensor.name in scans]
    affected = [tensor for tensor in scanned if not scans[tensor.name].is_finite]
    # If many tensors are affected, they have a common cause such as divergence, so they share one finding.
    groups = [affected] if len(affected) > _MAX_SEPARATE_FINDINGS else [[tensor] for tensor in affected]
    for first, *others in groups:
        tallies = {"NaN value": scans[first.name].nan, "infinite value": scans[first.name].infinite}
        actual = " and ".join(count(tally.count, noun) for noun, tally in tallies.items() if tally.count)
        index = element_index(first, min(tally.first for tally in tallies.values() if tally.first is not None))
        message = f"{clip(first.name)} contains {actual} out of {first.elements:,}. The first is at index {index}."
        if others:
            message += f" {len(others)} more tensors contain such values."
        hint = "Export an earlier checkpoint, and find out what went wrong in training or conversion."
        names = [tensor.name for tensor in (first, *others)]
        yield Problem(message, hint, tensors=names, expected="finite values", actual=actual)
    run.require_intact_files()


@Rule("all-zero", FAMILY, "error", "values", effect="degrades")
def all_zero(run: Run) -> Iterator[Problem]:
    """Checks that no matrix, norm weight or scale is all zeros.

    Why: Such a tensor outputs zero for every input. It was never trained, or was not gathered after sharded training.
    Fix: Export the draft again with the full weights.
    """
    layout = run.draft.layout
    rows = [row for row in layout.table.values() if row.used and row.name.endswith(".weight")]
    weights = [layout.tensors[row.name] for row in rows if row.name in layout.tensors]
    scale_suffixes = (*WEIGHT_SCALES, "scale_2", "input_scale")
    scales = [scale for scale in layout.scales.values() if scale.name.endswith(scale_suffixes)]
    zeroed = {name for name, scan in run.scans.items() if scan.all_zero}
    if names := [tensor.name for tensor in (*weights, *scales) if tensor.elements and tensor.name in zeroed]:
        hint = "Export the draft again, and check that the weights were trained and gathered from every rank."
        yield Problem(
            f"{names_are(names)} all zeros.", hint, tensors=names, expected="trained values", actual="all zeros"
        )
    run.require_intact_files()


@Rule("float16-overflow", FAMILY, "warning", "values")
def float16_overflow(run: Run) -> Iterator[Problem]:
    """Checks that no weight is too large for float16.

    Such a weight is an error if the config's dtype is float16.

    Why: The value becomes infinite if the engine casts the draft to float16. Trained weights are normally far smaller.
    Fix: Check whether training diverged. If it did not, serve the draft in bfloat16.
    """
    layout = run.draft.layout
    scans = run.scans
    scanned = (tensor for tensor in layout.tensors.values() if tensor.name in scans)
    if affected := [tensor for tensor in scanned if scans[tensor.name].large.count]:
        first = affected[0]
        tally = scans[first.name].large
        actual = f"{count(tally.count, 'value')} beyond ±{FLOAT16_MAX}"
        index = element_index(first, tally.first or 0)
        message = f"{clip(first.name)} contains {actual}, the limit of float16. The first is at index {index}."
        hint = "Check whether training diverged. If it did not, set the config's dtype to bfloat16 and serve in that."
        names = [tensor.name for tensor in affected]
        problem = Problem(message, hint, tensors=names, expected=f"values within ±{FLOAT16_MAX}", actual=actual)
        yield replace(problem, severity="error", effect="degrades") if layout.spec.dtype == "float16" else problem
    run.require_intact_files()


@Rule("file-checksum", FAMILY, "error", "values", effect="degrades", also_in=("files",))
def file_checksum(run: Run) -> Iterator[Problem]:
    """Checks that each tensor in a .bin file matches its stored checksum.

    Files in the safetensors format have no checksums.

    Why: torch.load does not verify the checksums, so damaged weights load without an error.
    Fix: Download or export the file again.
    """
    run.require_all_files()
    assert run.draft.weights is not None
    checksums = run.draft.weights.checksums
    if damaged := [checksum.storage for checksum in checksums if not checksum.matches(run.draft.source)]:
        names = [storage.name for storage in damaged]
        message = f"{damaged[0].file} is damaged: the checksum does not match for {listing(names)}."
        yield Problem(message, FETCH_AGAIN, tensors=names)
