"""Traces from hidden states that SpecForge or vLLM has captured.

SpecForge 0.2.0 saves `.ckpt` or `.ckpt.gz`: input_ids and loss_mask [N], aux_hidden_state [1, N, n × Ht], and
hidden_state [1, N, Ht], after the final norm. vLLM saves `.safetensors`: token_ids [N] and hidden_states
[N, layers, Ht]. speculators has it add the last layer's state, before the final norm, after the n aux states.
"""

import gzip
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from eagle3_spec.commands.probe.lossmasks import dataset_rows
from eagle3_spec.commands.probe.tables import TargetTables
from eagle3_spec.commands.probe.trace import Trace
from eagle3_spec.errors import CannotCheckError, UsageError
from eagle3_spec.io.locate import Location, unchanged
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, listing, show

MAX_FILES = 256
MAX_TOKENS = 2048
_SUFFIXES = (".ckpt", ".ckpt.gz", ".safetensors")
_SPECFORGE_KEYS = ("input_ids", "loss_mask", "aux_hidden_state", "hidden_state")
_VLLM_KEYS = ("token_ids", "hidden_states")


@dataclass(frozen=True)
class _Capture:
    tokens: Tensor
    answer: Tensor
    """True for the tokens that the draft is meant to continue from."""
    states: Tensor
    """[N, layers, Ht]"""
    final: Tensor | None


class CapturedTarget:
    def __init__(self, folder: Path, spec: TargetSpec, tables: TargetTables, notes: list[str]) -> None:
        paths = folder.rglob("*") if folder.is_dir() else [folder]
        found = sorted(path for path in paths if path.is_file() and path.name.endswith(_SUFFIXES))
        if not found:
            fault = "holds no captured states" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {fault}. Give a folder of {' or '.join(_SUFFIXES)} files.")
        self.files = found[:: math.ceil(len(found) / MAX_FILES)]
        self._spec, self._tables, self._notes = spec, tables, notes
        self._dataset_rows = dataset_rows(self.files)
        if len(self.files) < len(found):
            self._note(f"{len(self.files)} of the {len(found):,} files were used, evenly spread.")

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def traces(self, taps: Taps, draft_tokens: Tensor, progress: Progress) -> Iterator[Trace]:
        """`taps` are the layers that the files hold, in their order."""
        for done, path in enumerate(self.files):
            progress("Probing", done, len(self.files))
            source = LocalSource(path.parent)
            with unchanged(Location(str(path.parent), source)):
                capture = self._read(source.path(path.name), taps)
            if capture.answer[1:].any():
                yield self._trace(capture, taps, draft_tokens)

    def _read(self, path: Path, taps: Taps) -> _Capture:
        tensors, states = _load(path), len(taps)
        if all(key in tensors for key in _SPECFORGE_KEYS):
            tokens, mask, aux, final = (tensors[key] for key in _SPECFORGE_KEYS)
            capture = self._checked(path, tokens, aux, (states,))
            if mask.numel() != tokens.numel() or final.numel() != tokens.numel() * self._spec.hidden_size:
                raise UsageError(f"In {path}, loss_mask or hidden_state does not have one entry for each token.")
            kept = len(capture.tokens)
            final = final.reshape(tokens.numel(), -1)[:kept]
            _require_finite(path, final)
            return _Capture(capture.tokens, mask.flatten()[:kept] != 0, capture.states, final)
        if not all(key in tensors for key in _VLLM_KEYS):
            needs = f"SpecForge's {listing(_SPECFORGE_KEYS)}, or vLLM's {listing(_VLLM_KEYS)}"
            raise UsageError(f"{path} is not a file of captured states, which holds {needs}.")
        capture = self._checked(path, tensors["token_ids"], _dequantised(path, tensors), (states, states + 1))
        has_last = capture.states.shape[1] > states or taps[-1] == self._spec.layers
        last = self._tables.normed(capture.states[:, -1]) if has_last else None
        answer = self._loss_mask(path, tensors["token_ids"].flatten())[: len(capture.tokens)]
        return _Capture(capture.tokens, answer, capture.states[:, :states], last)

    def _loss_mask(self, path: Path, tokens: Tensor) -> Tensor:
        if (row := self._dataset_rows.get(path)) is None:
            fact = "The files do not mark the answer, and no speculators dataset lies beside them."
            self._note(f"{fact} So the prompts' rows are scored too, and the figures are likely to be too low.")
            return torch.ones_like(tokens, dtype=torch.bool)
        if row["input_ids"] != tokens.tolist() or len(row["loss_mask"] or ()) != len(tokens):
            raise UsageError(f"{path} holds other tokens than its row of the dataset beside it. Capture it again.")
        self._note("Only the answers' rows are scored, by the loss masks in the dataset beside the files.")
        return torch.tensor(list(map(bool, row["loss_mask"])))

    def _checked(self, path: Path, tokens: Tensor, states: Tensor, layers: tuple[int, ...]) -> _Capture:
        tokens, width = tokens.flatten(), self._spec.hidden_size
        if tokens.is_floating_point() or not len(tokens) or tokens.min() < 0 or tokens.max() >= self._spec.vocab_size:
            raise UsageError(f"{path} holds token ids that this target does not have. Check --target.")
        if not states.is_floating_point() or states.numel() not in [len(tokens) * number * width for number in layers]:
            wanted = f"{layers[0]} states of width {width} for each of {len(tokens)} tokens"
            raise UsageError(f"{path} holds states of shape {show(list(states.shape))}, but should hold {wanted}.")
        if len(tokens) > MAX_TOKENS:
            self._note(f"Sequences were cut to their first {MAX_TOKENS:,} tokens.")
        states, tokens = states.reshape(len(tokens), -1, width)[:MAX_TOKENS], tokens[:MAX_TOKENS].long()
        _require_finite(path, states)
        return _Capture(tokens, torch.ones_like(tokens, dtype=torch.bool), states, None)

    def _trace(self, capture: _Capture, taps: Taps, draft_tokens: Tensor) -> Trace:
        scored = capture.answer[1:].clone()
        first = int(scored.int().argmax())
        if capture.final is not None and self._tables.head is not None:
            self._note("The overlap comes from the target's head, applied to its captured last state.")
            choices, probabilities = self._tables.distribution(capture.final[first + 1 :], draft_tokens)
        else:
            cause = "The files lack the last layer's state" if capture.final is None else "The target's head is missing"
            self._note(f"{cause}, so there is no overlap, and the text's own next token counts as the target's choice.")
            choices, probabilities = capture.tokens[first + 2 :], None
        embeds = self._tables.embed(capture.tokens)
        states = capture.states.transpose(0, 1)
        return Trace(capture.tokens, scored, torch.tensor(taps), states, choices, embeds, probabilities)


def _require_finite(path: Path, states: Tensor) -> None:
    if not states.float().isfinite().all():
        raise UsageError(f"{path} holds NaN or infinite states. Capture it again.")


def _dequantised(path: Path, tensors: dict[str, Tensor]) -> Tensor:
    """speculators can store the states in FP8, with one factor for each token."""
    states, scales = tensors["hidden_states"], tensors.get("hidden_states_scales")
    if scales is None and states.itemsize > 1:
        return states
    if scales is None or scales.shape != (*states.shape[:1], *[1] * (states.dim() - 1)):
        raise UsageError(f"{path} holds quantised states, but no scale for each token. Capture it again.")
    return states.float() * scales.float()


def _load(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load(path.read_bytes())  # load_file would map it, and end the process if it were cut short
        stream = io.BytesIO(gzip.decompress(path.read_bytes())) if path.suffix == ".gz" else path
        loaded = torch.load(stream, map_location="cpu", weights_only=True)
    except MemoryError:
        raise CannotCheckError(f"{path} does not fit in memory.") from None
    except Exception as error:  # each reader has errors of its own
        message = f"{path} cannot be read as tensors ({clip(type(error).__name__)}). Capture it again, or remove it."
        raise UsageError(message) from None
    items = loaded.items() if isinstance(loaded, dict) else ()
    return {key: value for key, value in items if isinstance(value, Tensor)}
