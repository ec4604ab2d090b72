"""What a SpecForge training state records about its run, and how to compare a config file with that record."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

_MAX_REWRITTEN_BYTES = 100_000  # real configs have about 1 kB, and rewriting a huge one would take seconds


@dataclass(frozen=True)
class RecordedFile:
    path: str
    """The file's path on the training machine. eagle3-spec only shows this path, and never opens it."""
    size: int
    sha256: str


@dataclass(frozen=True)
class TrainingRecord:
    """A field is None if the training state does not record it."""

    config: RecordedFile | None = None
    """The draft config that the run was started with."""
    layer_ids: tuple[int, ...] | None = None
    """The aux layer ids that SpecForge gave to SGLang. Only a run that captures while it trains records them."""
    dtype: str | None = None
    settings: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    """The numbers and lists of numbers at the top level of the state, such as dflash_mask_token_id."""

    def matches_config(self, raw: bytes, config: dict[str, Any]) -> bool:
        """Return whether the run was started with this file. `raw` is its content, and `config` is its parsed JSON."""
        from hashlib import sha256  # hashlib loads OpenSSL, which would slow down start-up

        recorded = self.config
        if recorded is None:
            return False
        candidates = (content for content in _formatting_variants(raw, config) if len(content) == recorded.size)
        return any(sha256(content).hexdigest() == recorded.sha256 for content in candidates)


def _formatting_variants(raw: bytes, config: dict[str, Any]) -> Iterator[bytes]:
    """Yield the file as it is, and then as it may have been before git or an editor changed its layout."""
    yield raw
    if len(raw) > _MAX_REWRITTEN_BYTES:
        return
    layouts = product((2, 4, 1, "\t", None), (False, True))
    texts = [raw, *(json.dumps(config, indent=indent, sort_keys=sort).encode() for indent, sort in layouts)]
    for text, newline in product(texts, (b"\n", b"\r\n")):
        lines = newline.join(line.rstrip() for line in text.strip().splitlines())
        yield from (lines, lines + newline)
