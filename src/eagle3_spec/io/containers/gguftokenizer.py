"""Check the tokenizer in a draft's GGUF, as llama.cpp does when it loads it (src/llama-vocab.cpp)."""

from collections import Counter
from collections.abc import Iterator, Sized

from eagle3_spec.io.containers.ggufheader import Header, LongList, read_strings
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.config.gguf import BPE_TOKENIZERS, PRE_TOKENIZER, TOKENIZER, TOKENS
from eagle3_spec.wording import show

_MERGES, _SCORES, _TOKEN_TYPES = (f"tokenizer.ggml.{name}" for name in ("merges", "scores", "token_type"))
_WITHOUT_TOKENS = ("none", "no_vocab")
_TYPES = {
    TOKENIZER: ("string",),
    PRE_TOKENIZER: ("string",),
    TOKENS: ("array of string",),
    _MERGES: ("array of string",),
    _SCORES: ("array of float32", "array of int32"),
    _TOKEN_TYPES: ("array of int32",),
    **{f"tokenizer.ggml.{name}_token_id": ("uint32",) for name in ("bos", "eos", "eot", "unknown", "padding")},
    **{f"tokenizer.ggml.add_{name}_token": ("bool",) for name in ("bos", "eos")},
}


def tokenizer_fault(source: Source, name: str, header: Header) -> str | None:
    """Return the first thing that llama.cpp would refuse, as a clause."""
    return next(_faults(source, name, header), None)


def _faults(source: Source, name: str, header: Header) -> Iterator[str]:
    metadata = header.metadata
    if (model := metadata.get(TOKENIZER)) in _WITHOUT_TOKENS:
        return
    for key, allowed in _TYPES.items():
        if (found := header.types.get(key, allowed[0])) not in allowed:
            yield f"{key} has the type {found}, not {allowed[0]}"
    needs_merges = model == "gemma4" or (model in BPE_TOKENIZERS and metadata.get(PRE_TOKENIZER) != "kimi-k2")
    for key in (TOKENIZER, TOKENS, *([_MERGES] if needs_merges else [])):
        if key not in metadata:
            yield f"{key} is missing"
    tokens: LongList = metadata[TOKENS]
    for key in (_SCORES, _TOKEN_TYPES):
        if (length := _length(metadata.get(key, tokens))) < tokens.length:
            yield f"{key} has {length:,} entries for {tokens.length:,} tokens"
    # llama.cpp reads each token as a C string, and gives each empty one a name of its own.
    texts = Counter(token.partition(b"\0")[0] for token in read_strings(source, name, tokens))
    if len(texts) < tokens.length and (
        twice := next((text for text, times in texts.items() if text and times > 1), None)
    ):
        yield f"{TOKENS} lists {show(twice.decode(errors='replace'))} twice"


def _length(items: Sized | LongList) -> int:
    return items.length if isinstance(items, LongList) else len(items)
