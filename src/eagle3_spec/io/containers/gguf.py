"""Read GGUF, llama.cpp's format. One file holds the tensors, and its metadata holds the config and the tokenizer."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from eagle3_spec.algorithms import gguf_architecture
from eagle3_spec.io.arrays import read_vector
from eagle3_spec.io.containers.base import Contents
from eagle3_spec.io.containers.ggufheader import Entry, Header, LongList, read_header, read_strings
from eagle3_spec.io.faults import FileFault, UnsupportedFile, corrupt, truncated
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.config.gguf import (
    ARCHITECTURE,
    BPE_TOKENIZERS,
    PRE_TOKENIZER,
    TARGET_MODULES,
    TOKENIZER,
    TOKENS,
    Architecture,
    config_of,
    metadata_errors,
    missing_metadata_keys,
)
from eagle3_spec.spec.tensors.stored import BITS, GGUF_SCALES, StoredTensor
from eagle3_spec.wording import clip, listing, show

_CONVERT_AGAIN = "Convert the draft again, with a current convert_hf_to_gguf.py."
_ROPE_DIVISORS = "rope_freqs.weight"
_MAX_ROPE_DIVISORS = 2048
_DTYPE_NAMES = {dtype.value: dtype.name for dtype in GGMLQuantizationType}
_STANDARD_NAMES = {f"{module}.weight": f"{standard}.weight" for module, standard in TARGET_MODULES.items()}

_MERGES, _SCORES, _TOKEN_TYPES = (f"tokenizer.ggml.{name}" for name in ("merges", "scores", "token_type"))
_WITHOUT_TOKENS = ("none", "no_vocab")
_TOKENIZER_KEY_TYPES = {
    TOKENIZER: ("string",),
    PRE_TOKENIZER: ("string",),
    TOKENS: ("array of string",),
    _MERGES: ("array of string",),
    _SCORES: ("array of float32", "array of int32"),
    _TOKEN_TYPES: ("array of int32",),
    **{f"tokenizer.ggml.{name}_token_id": ("uint32",) for name in ("bos", "eos", "eot", "unknown", "padding")},
    **{f"tokenizer.ggml.add_{name}_token": ("bool",) for name in ("bos", "eos")},
}


def read_gguf(source: Source, name: str) -> Contents:
    header = read_header(source, name)
    metadata = {key: value for key, value in header.metadata.items() if not isinstance(value, LongList)}
    if isinstance(tokens := header.metadata.get(TOKENS), LongList):
        metadata[TOKENS] = tokens.length
    alignment = header.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise corrupt(name, "its general.alignment is not a power of two")
    data_start = header.end + -header.end % alignment
    if (architecture := gguf_architecture(metadata)) is None:  # the file is not a draft
        tensors = [_listed_tensor(name, entry, data_start) for entry in header.entries]
        return Contents(tensors, config=config_of(metadata), standard_names=_STANDARD_NAMES)
    _check_metadata(name, metadata, header, architecture)
    tensors = [_draft_tensor(name, entry, data_start) for entry in header.entries]
    faults = _layout_faults(name, source.size(name), tensors, data_start, alignment)
    stored = {tensor.name: tensor for tensor in tensors}
    rope_tensor = stored.pop(_ROPE_DIVISORS, None)
    rope_divisors = _rope_divisors(source, rope_tensor, metadata) if rope_tensor and not faults else None
    if problem := _tokenizer_problem(source, name, header):
        message = f"llama.cpp cannot load the tokenizer in {name}: {problem}."
        hint = "Convert the draft again, with the target's tokenizer files in the --target-model-dir folder."
        faults.append(FileFault("gguf-tokenizer", name, message, hint))
    shapes = {tensor.name: tensor.shape for tensor in stored.values()}
    config = config_of(metadata, architecture, shapes, rope_divisors)
    return Contents(list(stored.values()), faults, config=config, is_draft=True)


def _check_metadata(name: str, metadata: dict[str, Any], header: Header, architecture: Architecture) -> None:
    if metadata.get("split.count", 1) not in (0, 1):
        raise UnsupportedFile(f"{name} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`.")
    if missing_keys := missing_metadata_keys(metadata, architecture):
        empty = "" if header.entries else " The file has no tensors either."
        keys = listing(missing_keys, 8)
        message = f"{name} is a GGUF of the architecture {architecture.name}, but its metadata lacks {keys}.{empty}"
        raise FileFault("config-missing", name, message, _CONVERT_AGAIN)
    if problem := next(metadata_errors(metadata, header.types, architecture), None):
        raise FileFault("config-syntax", name, f"In {name}, {problem}.", _CONVERT_AGAIN)


def _rope_divisors(source: Source, tensor: StoredTensor, metadata: dict[str, Any]) -> tuple[float, ...]:
    """Read the numbers by which llama.cpp divides the RoPE frequencies."""
    is_vector = tensor.dtype == "F32" and len(tensor.shape) == 1 and 0 < tensor.elements <= _MAX_ROPE_DIVISORS
    values = read_vector(source, tensor) if is_vector else ()
    rotary_dim = metadata.get(f"{metadata[ARCHITECTURE]}.rope.dimension_count", 2 * len(values))
    if not values or rotary_dim != 2 * len(values) or not all(0 < value < math.inf for value in values):
        message = f"In {tensor.file}, {tensor.name} does not hold one positive float32 for each RoPE frequency."
        raise FileFault("config-syntax", tensor.file, message, _CONVERT_AGAIN)
    return values


def _listed_tensor(file: str, entry: Entry, data_start: int) -> StoredTensor:
    """Describe a tensor without its block size. That is enough for a target, whose quantised tensors are not read."""
    dtype = _DTYPE_NAMES.get(entry.type_id, f"number {entry.type_id}")
    return StoredTensor(entry.name, dtype, entry.shape, file, data_start + entry.offset)


def _draft_tensor(file: str, entry: Entry, data_start: int) -> StoredTensor:
    """Describe a draft's tensor, including the block size if it is quantised."""
    tensor = _listed_tensor(file, entry, data_start)
    if (dtype := tensor.dtype) in BITS:
        return tensor
    if dtype not in GGUF_SCALES:
        raise UnsupportedFile(f"In {file}, {clip(entry.name)} has the type {dtype}, which is unsupported.")
    block = GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
    if not entry.shape or not tensor.elements or entry.shape[-1] % block[0]:
        raise corrupt(file, f"the rows of {clip(entry.name)} do not consist of whole {dtype} blocks")
    return replace(tensor, block=block)


def _layout_faults(
    file: str, size: int, tensors: list[StoredTensor], data_start: int, alignment: int
) -> list[FileFault]:
    """Check that the tensors follow each other in the listed order and are aligned, as llama.cpp requires."""
    seen = set()
    end = data_start
    for tensor in tensors:
        if tensor.name in seen:
            raise corrupt(file, f"it lists {clip(tensor.name)} twice")
        if tensor.offset != end + -end % alignment:
            raise corrupt(file, f"{clip(tensor.name)} does not start where the tensor before it ends")
        seen.add(tensor.name)
        end = tensor.offset + tensor.nbytes
    return [truncated(file, size, end)] if tensors and size < end else []


def _tokenizer_problem(source: Source, name: str, header: Header) -> str | None:
    """Return the first reason why llama.cpp (src/llama-vocab.cpp) would reject the tokenizer."""
    metadata = header.metadata
    if (model := metadata.get(TOKENIZER)) in _WITHOUT_TOKENS:
        return None
    for key, allowed in _TOKENIZER_KEY_TYPES.items():
        if (actual := header.types.get(key, allowed[0])) not in allowed:
            return f"{key} has the type {actual}, not {allowed[0]}"
    needs_merges = model == "gemma4" or (model in BPE_TOKENIZERS and metadata.get(PRE_TOKENIZER) != "kimi-k2")
    for key in (TOKENIZER, TOKENS, *([_MERGES] if needs_merges else [])):
        if key not in metadata:
            return f"{key} is missing"
    tokens: LongList = metadata[TOKENS]
    for key in (_SCORES, _TOKEN_TYPES):
        items = metadata.get(key, tokens)  # these two keys are optional
        length = items.length if isinstance(items, LongList) else len(items)
        if length < tokens.length:
            return f"{key} has {length:,} entries for {tokens.length:,} tokens"
    # llama.cpp reads each token as a C string. It renames each empty token, so empty tokens may repeat.
    texts = Counter(token.partition(b"\0")[0] for token in read_strings(source, name, tokens))
    if len(texts) == tokens.length:
        return None
    duplicate = next((text for text, times in texts.items() if text and times > 1), None)
    return f"{TOKENS} lists {show(duplicate.decode(errors='replace'))} twice" if duplicate else None
