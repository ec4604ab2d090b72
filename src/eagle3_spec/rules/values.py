"""The weights' values."""

from collections.abc import Iterator

from eagle3_spec.io.faults import FETCH_AGAIN
from eagle3_spec.rules.registry import Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.names import WEIGHT_SCALES
from eagle3_spec.spec.tensors import FLOAT16_MAX, StoredTensor
from eagle3_spec.wording import are, clip, count, listing, show

_FEW = 4
_SUSPECT_ZERO_SHARE = 1 / 16
_EARLIER = "Export an earlier checkpoint, and find out what went wrong in training or conversion."


def _index(tensor: StoredTensor, flat: int) -> str:
    index = []
    for length in reversed(tensor.shape):
        flat, position = divmod(flat, length)
        index.append(position)
    return show(index[::-1])


def _need_everything(run: Run) -> None:
    """Called last: what could be read is reported, but the rule does not count as passed."""
    run.need_every_file()
    run.need_every_byte(run.stored)


@rule("non-finite", "error", "values")
def non_finite(run: Run) -> Iterator[Problem]:
    """No weight is NaN or infinite.

    Why: One such value turns every logit into NaN, and the engines load it unchecked.
    Mend: Export a checkpoint from before training diverged.
    """
    scans = run.scans
    spoilt = [t for t in run.stored if t.name in scans and (scans[t.name].nan.count or scans[t.name].infinite.count)]
    # A few are separate accidents. More have one cause, such as a run that diverged.
    for tensor, *others in [spoilt] if len(spoilt) > _FEW else [[tensor] for tensor in spoilt]:
        tallies = {"NaN value": scans[tensor.name].nan, "infinite value": scans[tensor.name].infinite}
        found = " and ".join(count(tally.count, noun) for noun, tally in tallies.items() if tally.count)
        first = _index(tensor, min(tally.first for tally in tallies.values() if tally.first is not None))
        message = f"{clip(tensor.name)} holds {found} among {tensor.elements:,}, the first at index {first}."
        if others:
            message += f" {len(others)} more tensors hold such values."
        yield Problem(message, _EARLIER, None, [item.name for item in (tensor, *others)], "finite values", found)
    _need_everything(run)


@rule("all-zero", "error", "values")
def all_zero(run: Run) -> Iterator[Problem]:
    """No matrix, norm weight or scale is all zeros.

    Why: Nothing passes through it. It was never trained, or never gathered from a sharded run.
    Mend: Export again with the full weights.
    """
    layout = run.layout
    needed = [
        tensor
        for name, tensor in layout.tensors.items()
        if layout.table[name].used and layout.table[name].kind in ("matrix", "norm")
    ]
    needed += [scale for scale in layout.scales.values() if scale.name.endswith((*WEIGHT_SCALES, "input_scale"))]
    if dead := [
        tensor.name for tensor in needed if tensor.elements and (scan := run.scans.get(tensor.name)) and scan.all_zero
    ]:
        hint = "Export again, and check that the weights were trained and gathered from every rank."
        yield Problem(f"{are(dead)} all zeros.", hint, None, dead, "trained values", "all zeros")
    _need_everything(run)


@rule("zero-stretch", "warning", "values")
def zero_stretch(run: Run) -> Iterator[Problem]:
    """No large part of a weight is zeros: less than a sixteenth, counted in blocks of 512 KiB.

    Why: That is the trace of a shard that was never gathered, or of a download into a preallocated file.
    Mend: Download or export the draft again.
    """
    for tensor in run.layout.tensors.values():
        scan = run.scans.get(tensor.name)
        if scan and not scan.all_zero and scan.zeros.count > _SUSPECT_ZERO_SHARE * tensor.elements:
            share, first = scan.zeros.count / tensor.elements, _index(tensor, scan.zeros.first or 0)
            message = f"{share:.0%} of {tensor.name} lies in long stretches of zeros, the first at index {first}."
            yield Problem(message, "Download or export it again, unless that is padding.", tensors=[tensor.name])
    _need_everything(run)


@rule("float16-overflow", "warning", "values")
def float16_overflow(run: Run) -> Iterator[Problem]:
    """No weight is too large for float16. Where the config's dtype is float16, that is an error.

    Why: Such a value becomes infinite when the engine casts the draft, and trained weights are far smaller.
    Mend: Check the training run. Otherwise serve in bfloat16.
    """
    layout, scans = run.layout, run.scans
    if large := [
        tensor for tensor in layout.tensors.values() if tensor.name in scans and scans[tensor.name].large.count
    ]:
        tally = scans[large[0].name].large
        found, first = f"{count(tally.count, 'value')} beyond ±{FLOAT16_MAX}", _index(large[0], tally.first or 0)
        yield Problem(
            f"{clip(large[0].name)} holds {found}, the first at index {first}. That overflows float16.",
            "Check whether training diverged. If not, state and serve bfloat16.",
            tensors=[tensor.name for tensor in large],
            expected=f"values within ±{FLOAT16_MAX}",
            actual=found,
            severity="error" if layout.spec.dtype == "float16" else None,
        )
    _need_everything(run)


@rule("file-checksum", "error", "values")
def file_checksum(run: Run) -> Iterator[Problem]:
    """In a .bin file, each tensor's bytes match the checksum stored with them. safetensors has none.

    Why: torch.load does not look at the checksums, so damaged weights load without a word.
    Mend: Download or export the file again.
    """
    run.need_every_file()
    assert run.checkpoint.weights is not None
    if damaged := [item.storage for item in run.checkpoint.weights.checksums if not item.holds(run.checkpoint.source)]:
        names = [storage.name for storage in damaged]
        yield Problem(
            f"{damaged[0].file} is damaged: the checksum fails for {listing(names)}.", FETCH_AGAIN, tensors=names
        )
