"""Changes to the tensors: their names and the vocabulary maps. No weight's bytes change."""

import struct
from dataclasses import replace

from eagle3_spec.fix.draft import Piece, Refusal, Rewrite
from eagle3_spec.spec.names import layer_of, portable_name, split_name
from eagle3_spec.spec.table import MAPS
from eagle3_spec.spec.tensors import INTEGERS
from eagle3_spec.wording import count, listing

# The largest magnitude below which each type holds every integer.
_EXACT_BELOW = {"BF16": 2**8, "F16": 2**11, "F32": 2**24, "F64": 2**53}


def mend_tensors(rewrite: Rewrite) -> None:
    _rename(rewrite)
    _share_later_norms(rewrite)
    _mend_offsets(rewrite)
    _drop_needless_maps(rewrite)
    _mend_mask(rewrite)


def _rename(rewrite: Rewrite) -> None:
    layout = rewrite.case.layout
    unknown = {tensor.name for tensor in layout.unknown}
    names = {
        old: old if old in unknown else portable_name(split_name(old).canonical, layout.spec.num_hidden_layers)
        for old in rewrite.pieces
    }
    rewrite.pieces = {names[old]: piece for old, piece in rewrite.pieces.items()}
    if changed := [old for old, new in names.items() if old != new]:
        example = f"{changed[0]} → {names[changed[0]]}"
        rewrite.changes.append(
            f"{count(len(changed), 'tensor')} renamed, such as {example} (the names that the engines load)"
        )


def _share_later_norms(rewrite: Rewrite) -> None:
    """SGLang and vLLM read a later layer's first norm under different names, so it is stored under both."""
    case = rewrite.case
    for name, tensor in case.layout.tensors.items():
        for own, other in (("input_layernorm", "hidden_norm"), ("hidden_norm", "input_layernorm")):
            if layer_of(name) and name.endswith(f".{own}.weight") and case.layout.table[name].used:
                twin = name.replace(own, other)
                if twin not in rewrite.pieces or not case.same_vector(tensor, rewrite.pieces[twin].tensor):
                    rewrite.pieces[twin] = Piece(tensor)
                    rewrite.changes.append(f"{twin} becomes a copy of {name} (the engines differ on which they read)")


def _mend_offsets(rewrite: Rewrite) -> None:
    if (piece := rewrite.pieces.get("d2t")) is None:
        return
    maps, tensor = rewrite.case.maps, piece.tensor
    if maps is None or maps.d2t is None:
        raise Refusal("d2t does not hold whole numbers. Restore the original map.")
    offsets = list(maps.d2t)
    if tensor.dtype not in INTEGERS:
        if maps.t2d is None and max(map(abs, offsets)) >= _EXACT_BELOW.get(tensor.dtype, 0):
            raise Refusal(f"d2t is {tensor.type_name}, which may have rounded its offsets. Restore the original map.")
        rewrite.changes.append(f"d2t: {tensor.type_name} → int64 (the same values)")
    elif not maps.holds_absolute_ids:
        return
    if maps.holds_absolute_ids:
        offsets = [token - index for index, token in enumerate(offsets)]
        rewrite.changes.append("d2t: absolute token ids → offsets (the engines add the index)")
    rewrite.pieces["d2t"] = Piece(replace(tensor, dtype="I64"), struct.pack(f"<{len(offsets)}q", *offsets))


def _drop_needless_maps(rewrite: Rewrite) -> None:
    maps, pieces = rewrite.case.maps, rewrite.pieces
    if maps is None or rewrite.case.layout.spec.reduced:
        return
    rewritten = pieces["d2t"].data if "d2t" in pieces else None
    if not any(rewritten or maps.d2t or ()) and (present := [name for name in MAPS if pieces.pop(name, None)]):
        rewrite.changes.append(
            f"{listing(present)} removed (at the full vocabulary they say nothing, and vLLM fails on d2t)"
        )


def _mend_mask(rewrite: Rewrite) -> None:
    maps, piece = rewrite.case.maps, rewrite.pieces.get("t2d")
    if piece and maps and maps.t2d and piece.tensor.dtype not in ("BOOL", "U8"):
        rewrite.pieces["t2d"] = Piece(replace(piece.tensor, dtype="BOOL"), bytes(map(bool, maps.t2d)))
        rewrite.changes.append(f"t2d: {piece.tensor.type_name} → bool (the same values)")
