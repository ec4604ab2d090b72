"""Changes to the tensors: their names and the vocabulary maps. No weight's bytes change."""

import struct
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.rewrite import OutputTensor, Refusal, Rewrite
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.spec.tensors.stored import INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import MAPS
from eagle3_spec.wording import count, listing

# The magnitude below which each type holds every integer exactly.
_EXACT_BELOW = {"BF16": 2**8, "F16": 2**11, "F32": 2**24, "F64": 2**53}


def fix_tensors(rewrite: Rewrite) -> None:
    _copy_later_norms(rewrite)
    _mend_offsets(rewrite)
    _fetch_side_map(rewrite)
    _mend_mask(rewrite)
    _drop_identity_maps(rewrite)
    names_load = all(_finds_tensors(engine, rewrite.draft) for engine in rewrite.engines)
    if not names_load or "tensors" in rewrite.error_topics:
        _rename(rewrite)


def _finds_tensors(engine: Engine, draft: Checkpoint) -> bool:
    layout = draft.layout
    try:
        found = {name: engine.parameter_for(t.name, layout.spec, layout.table) for name, t in layout.tensors.items()}
    except EngineFailure:
        return False
    return all(parameter == name for name, parameter in found.items() if name != "t2d")


def _rename(rewrite: Rewrite) -> None:
    layout = rewrite.draft.layout
    known = rewrite.tensors.keys() - {tensor.name for tensor in layout.unknown}
    names = {old: layout.spec.names.split(old).canonical for old in rewrite.tensors if old in known}
    if not rewrite.draft.algorithm.read_config(
        rewrite.config
    ).trainer_format.nested:  # speculators itself loads only layers.N
        names = {old: layout.spec.names.portable(new, layout.spec.num_hidden_layers) for old, new in names.items()}
    rewrite.tensors = {names.get(old, old): output for old, output in rewrite.tensors.items()}
    if changed := [old for old, new in names.items() if old != new]:
        example = f"such as {changed[0]} → {names[changed[0]]}"
        rewrite.changes.append(f"{count(len(changed), 'tensor')} renamed, {example} (the names that the engines load)")


def _copy_later_norms(rewrite: Rewrite) -> None:
    """Store a later layer's first norm under its other name too, if an engine reads that one."""
    layout, read = rewrite.draft.layout, tuple(f".{engine.later_norm}.weight" for engine in rewrite.engines)
    for name, tensor in layout.tensors.items():
        other_name = layout.table[name].other_name
        if not (other_name and layout.table[name].used and other_name.endswith(read)):
            continue
        other = layout.tensors.get(other_name)
        if other is None or not rewrite.draft.same_vector(tensor, other):
            stored = other.name if other else f"{tensor.name.rsplit('.', 2)[0]}.{other_name.split('.', 2)[2]}"
            rewrite.tensors[stored] = OutputTensor(tensor)
            rewrite.changes.append(f"{other_name} becomes a copy of {name} (the engines differ on which they read)")


def _mend_offsets(rewrite: Rewrite) -> None:
    if (tensor := rewrite.draft.layout.tensors.get("d2t")) is None:
        return
    if (maps := rewrite.draft.maps).d2t is None:
        raise Refusal("d2t does not hold whole numbers. Restore the original map.")
    offsets = list(maps.d2t)
    if tensor.dtype not in INTEGERS:
        # With t2d, the check of the copy shows whether they were rounded.
        if maps.t2d is None and max(map(abs, offsets)) >= _EXACT_BELOW.get(tensor.dtype, 0):
            raise Refusal(f"d2t is {tensor.type_name}, which may have rounded its offsets. Restore the original map.")
        rewrite.changes.append(f"d2t: {tensor.type_name} → int64 (the same values)")
    elif not maps.holds_absolute_ids:
        return
    if maps.holds_absolute_ids:
        offsets = [token - index for index, token in enumerate(offsets)]
        rewrite.changes.append("d2t: absolute token ids → offsets (the engines add the index)")
    rewrite.tensors[tensor.name] = OutputTensor(
        replace(tensor, dtype="I64"), struct.pack(f"<{len(offsets)}q", *offsets)
    )


def _fetch_side_map(rewrite: Rewrite) -> None:
    draft = rewrite.draft
    if any(row.name == "d2t" for row in draft.layout.missing) and draft.side_map:
        file, tokens = draft.side_map
        data = struct.pack(f"<{len(tokens)}q", *(token - index for index, token in enumerate(tokens)))
        rewrite.tensors["d2t"] = OutputTensor(StoredTensor("d2t", "I64", (len(tokens),), file, 0), data)
        rewrite.changes.append(f"d2t added (the offsets of the tokens that {file} lists)")


def _mend_mask(rewrite: Rewrite) -> None:
    tensor = rewrite.draft.layout.tensors.get("t2d")
    if tensor and tensor.dtype not in ("BOOL", "U8") and (mask := rewrite.draft.maps.t2d):
        rewrite.tensors[tensor.name] = OutputTensor(replace(tensor, dtype="BOOL"), bytes(map(bool, mask)))
        rewrite.changes.append(f"t2d: {tensor.type_name} → bool (the same values)")


def _drop_identity_maps(rewrite: Rewrite) -> None:
    draft, tensors = rewrite.draft, rewrite.draft.layout.tensors
    if "d2t" not in tensors or any(rewrite.tensors[tensors["d2t"].name].data or draft.maps.d2t or ()):
        return
    if titles := [
        engine.title for engine in rewrite.engines if "d2t" not in engine.parameters(draft, draft.from_weights)
    ]:
        names = [tensors[name].name for name in MAPS if name in tensors]
        rewrite.tensors = {name: output for name, output in rewrite.tensors.items() if name not in names}
        rewrite.changes.append(f"{listing(names)} removed (at the full vocabulary, {titles[0]} fails on d2t)")
