"""GGUF, llama.cpp's format. One file holds the tensors, and the config as its metadata."""

import math
from dataclasses import replace
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from eagle3_spec.algorithms import gguf_architecture
from eagle3_spec.io.arrays import read_vector
from eagle3_spec.io.containers.base import Contents
from eagle3_spec.io.containers.ggufheader import Entry, Header, LongList, read_header
from eagle3_spec.io.containers.gguftokenizer import tokenizer_fault
from eagle3_spec.io.faults import FileFault, UnsupportedFile, corrupt, truncated
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.config.gguf import ARCHITECTURE, TOKENS, Architecture, config_of, lacking_keys, metadata_faults
from eagle3_spec.spec.tensors.stored import BITS, GGUF_SCALES, StoredTensor
from eagle3_spec.wording import clip, listing

CONVERT_AGAIN = "Convert the draft again, with a current convert_hf_to_gguf.py."
_ROPE_DIVISORS, _MAX_ROPE_DIVISORS = "rope_freqs.weight", 2048


def read_gguf(source: Source, name: str) -> Contents:
    header = read_header(source, name)
    metadata = {key: value for key, value in header.metadata.items() if not isinstance(value, LongList)}
    if isinstance(tokens := header.metadata.get(TOKENS), LongList):
        metadata[TOKENS] = tokens.length
    start = _data_start(name, header)
    if (draft := gguf_architecture(metadata)) is None:
        return Contents([_listed(name, entry, start) for entry in header.entries], config=config_of(metadata))
    _check_metadata(name, metadata, header, draft)
    tensors = [_tensor(name, entry, start) for entry in header.entries]
    faults = _layout_faults(name, source.size(name), tensors, start, _alignment(header))
    stored = {tensor.name: tensor for tensor in tensors}
    divisors, shapes = stored.pop(_ROPE_DIVISORS, None), {key: tensor.shape for key, tensor in stored.items()}
    values = _rope_divisors(source, divisors, metadata) if divisors and not faults else None
    if fault := tokenizer_fault(source, name, header):
        hint = "Convert the draft again, with the target's tokenizer files in the folder that --target-model-dir names."
        faults.append(
            FileFault("gguf-tokenizer", name, f"llama.cpp cannot load the tokenizer in {name}: {fault}.", hint)
        )
    return Contents(list(stored.values()), faults, config=config_of(metadata, draft, shapes, values))


def _check_metadata(name: str, metadata: dict[str, Any], header: Header, draft: Architecture) -> None:
    if metadata.get("split.count", 1) not in (0, 1):
        raise UnsupportedFile(f"{name} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`.")
    if lacking := lacking_keys(metadata, draft):
        empty = "" if header.entries else " It holds no tensors either."
        message = f"{name} is an EAGLE-3 GGUF, but its metadata lacks {listing(lacking, 8)}.{empty}"
        raise FileFault("config-missing", name, message, CONVERT_AGAIN)
    if fault := next(metadata_faults(metadata, header.types, draft), None):
        raise FileFault("config-syntax", name, f"In {name}, {fault}.", CONVERT_AGAIN)


def _rope_divisors(source: Source, tensor: StoredTensor, metadata: dict[str, Any]) -> tuple[float, ...]:
    is_vector = tensor.dtype == "F32" and len(tensor.shape) == 1 and 0 < tensor.elements <= _MAX_ROPE_DIVISORS
    values = read_vector(source, tensor) if is_vector else ()
    rotated = metadata.get(f"{metadata[ARCHITECTURE]}.rope.dimension_count", 2 * len(values))
    if not values or rotated != 2 * len(values) or not all(0 < value < math.inf for value in values):
        message = f"In {tensor.file}, {tensor.name} does not hold one positive float32 for each RoPE frequency."
        raise FileFault("config-syntax", tensor.file, message, CONVERT_AGAIN)
    return values


def _alignment(header: Header) -> int:
    value = header.metadata.get("general.alignment", 32)
    return value if type(value) is int and value > 0 and value.bit_count() == 1 else 0


def _data_start(name: str, header: Header) -> int:
    if not (alignment := _alignment(header)):
        raise corrupt(name, "its general.alignment is not a power of two")
    return header.end + -header.end % alignment


def _type_name(entry: Entry) -> str:
    return next((kind.name for kind in GGMLQuantizationType if kind == entry.type_id), f"number {entry.type_id}")


def _listed(file: str, entry: Entry, start: int) -> StoredTensor:
    """A target's tensors need no sizes unless they are plain."""
    return StoredTensor(entry.name, _type_name(entry), entry.shape, file, start + entry.offset)


def _tensor(file: str, entry: Entry, start: int) -> StoredTensor:
    tensor = _listed(file, entry, start)
    if (kind := tensor.dtype) in BITS:
        return tensor
    if kind not in GGUF_SCALES:
        raise UnsupportedFile(f"In {file}, {clip(entry.name)} has the type {kind}, which eagle3-spec does not cover.")
    block = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    if not entry.shape or not tensor.elements or entry.shape[-1] % block[0]:
        raise corrupt(file, f"the rows of {clip(entry.name)} do not consist of whole {kind} blocks")
    return replace(tensor, block=block)


def _layout_faults(file: str, size: int, tensors: list[StoredTensor], start: int, alignment: int) -> list[FileFault]:
    """llama.cpp needs the tensors in their listed order, each at the next aligned place."""
    seen, end = set(), start
    for tensor in tensors:
        if tensor.name in seen:
            raise corrupt(file, f"it lists {clip(tensor.name)} twice")
        if tensor.offset != end + -end % alignment:
            raise corrupt(file, f"{clip(tensor.name)} does not start where the tensor before it ends")
        seen.add(tensor.name)
        end = tensor.offset + tensor.nbytes
    return [truncated(file, size, end)] if tensors and size < end else []
