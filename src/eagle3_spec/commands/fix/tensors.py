"""The changes that `fix` makes to the tensors. Weights may be renamed or copied, but are never recomputed."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.rewrite import OutputTensor, Refusal, Rewrite
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.spec.tensors.stored import INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import MAPS
from eagle3_spec.wording import count, listing

# Each float dtype stores every integer below this magnitude exactly.
_EXACT_BELOW = {"BF16": 2**8, "F16": 2**11, "F32": 2**24, "F64": 2**53}


def fix_tensors(rewrite: Rewrite) -> None:
    _copy_norms_to_aliases(rewrite)
    _fix_d2t(rewrite)
    _add_d2t_from_side_file(rewrite)
    _fix_t2d(rewrite)
    _drop_identity_maps(rewrite)
    engines_find_tensors = all(_finds_tensors(engine, rewrite.draft) for engine in rewrite.engines)
    if not engines_find_tensors or "tensors" in rewrite.error_topics:
        _rename_tensors(rewrite)


def _finds_tensors(engine: Engine, draft: Checkpoint) -> bool:
    """Return whether the engine loads each stored tensor into the right parameter."""
    layout = draft.layout
    try:
        parameters = {
            name: engine.parameter_for(tensor.name, layout.spec, layout.table)
            for name, tensor in layout.tensors.items()
        }
    except EngineFailure:
        return False
    return all(parameter == name for name, parameter in parameters.items() if name != "t2d")


def _rename_tensors(rewrite: Rewrite) -> None:
    """Give each known tensor the name that the most engines load."""
    layout = rewrite.draft.layout
    spec = layout.spec
    unknown = {tensor.name for tensor in layout.unknown}
    new_names = {old: spec.names.split(old).canonical for old in rewrite.tensors if old not in unknown}
    # speculators accepts only the canonical names, such as layers.0.mlp. Any other draft gets the portable names,
    # which are those that the most engine releases accept.
    if not rewrite.draft.algorithm.read_config(rewrite.config).trainer_format.is_speculators:
        new_names = {old: spec.names.portable(new, spec.num_hidden_layers) for old, new in new_names.items()}
    rewrite.tensors = {new_names.get(old, old): output for old, output in rewrite.tensors.items()}
    if renamed := [old for old, new in new_names.items() if old != new]:
        example = f"such as {renamed[0]} → {new_names[renamed[0]]}"
        rewrite.changes.append(f"{count(len(renamed), 'tensor')} renamed, {example} (the names that the engines load)")


def _copy_norms_to_aliases(rewrite: Rewrite) -> None:
    """Copy each trained norm to the name that an engine reads, replacing any other tensor with that name.

    From the second layer on, the engines use different names for the norm before attention.
    """
    layout = rewrite.draft.layout
    suffixes_read = tuple(f".{engine.later_layers_norm_name}.weight" for engine in rewrite.engines)
    for name, tensor in layout.tensors.items():
        alias = layout.table[name].other_name
        if not (alias and layout.table[name].used and alias.endswith(suffixes_read)):
            continue
        existing = layout.tensors.get(alias)
        if existing is None or not rewrite.draft.same_vector(tensor, existing):
            layer_prefix = tensor.name.rsplit(".", 2)[0]
            name_in_layer = alias.split(".", 2)[2]
            stored_name = existing.name if existing else f"{layer_prefix}.{name_in_layer}"
            rewrite.tensors[stored_name] = OutputTensor(tensor)
            rewrite.changes.append(f"{alias} set to a copy of {name} (engines read this norm under different names)")


def _fix_d2t(rewrite: Rewrite) -> None:
    """Store d2t as int64 offsets, if it has a float dtype or holds absolute token ids."""
    tensor = rewrite.draft.layout.tensors.get("d2t")
    if tensor is None:
        return
    maps = rewrite.draft.maps
    if maps.d2t is None:
        raise Refusal("d2t has values that are not whole numbers. Restore the original vocabulary map.")
    if tensor.dtype in INTEGERS and not maps.holds_absolute_ids:
        return
    if tensor.dtype not in INTEGERS:
        # If t2d exists, validating the copy will show whether the offsets were rounded.
        if maps.t2d is None and max(map(abs, maps.d2t)) >= _EXACT_BELOW.get(tensor.dtype, 0):
            raise Refusal(
                f"d2t is stored as {tensor.type_name}, which may have rounded its offsets. "
                "Restore the original vocabulary map."
            )
        rewrite.changes.append(f"d2t: {tensor.type_name} → int64 (the values are unchanged)")
    offsets: Sequence[int] = maps.d2t
    if maps.holds_absolute_ids:
        offsets = _as_offsets(maps.d2t)
        rewrite.changes.append("d2t: absolute token ids → offsets (the engines add the row index to each entry)")
    rewrite.tensors[tensor.name] = OutputTensor(replace(tensor, dtype="I64"), _int64_bytes(offsets))


def _add_d2t_from_side_file(rewrite: Rewrite) -> None:
    """Add a missing d2t, if a separate file in the checkpoint lists the draft's tokens."""
    draft = rewrite.draft
    if any(row.name == "d2t" for row in draft.layout.missing) and draft.side_map:
        file, tokens = draft.side_map
        tensor = StoredTensor("d2t", "I64", (len(tokens),), file, 0)
        rewrite.tensors["d2t"] = OutputTensor(tensor, _int64_bytes(_as_offsets(tokens)))
        rewrite.changes.append(f"d2t added (built from the token ids in {file})")


def _as_offsets(tokens: Sequence[int]) -> list[int]:
    return [token - row for row, token in enumerate(tokens)]


def _int64_bytes(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _fix_t2d(rewrite: Rewrite) -> None:
    """Store t2d as bool, if it has a wider dtype."""
    tensor = rewrite.draft.layout.tensors.get("t2d")
    if tensor and tensor.dtype not in ("BOOL", "U8") and (mask := rewrite.draft.maps.t2d):
        rewrite.tensors[tensor.name] = OutputTensor(replace(tensor, dtype="BOOL"), bytes(map(bool, mask)))
        rewrite.changes.append(f"t2d: {tensor.type_name} → bool (the values are unchanged)")


def _drop_identity_maps(rewrite: Rewrite) -> None:
    """Remove the maps from a draft that has the target's full vocabulary, if an engine would crash on them."""
    draft = rewrite.draft
    tensors = draft.layout.tensors
    if "d2t" not in tensors:
        return
    new_or_stored_offsets = rewrite.tensors[tensors["d2t"].name].data or draft.maps.d2t or ()
    if any(new_or_stored_offsets):  # an identity map is all zeros, both as bytes and as numbers
        return
    if failing := [engine for engine in rewrite.engines if "d2t" not in engine.parameters(draft, draft.from_weights)]:
        names = [tensors[name].name for name in MAPS if name in tensors]
        rewrite.tensors = {name: output for name, output in rewrite.tensors.items() if name not in names}
        reason = f"{failing[0].title} fails to load d2t if the draft has the target's full vocabulary"
        rewrite.changes.append(f"{listing(names)} removed ({reason})")
