"""Read traces from files of hidden states that SpecForge or vLLM has captured.

Below, N is the number of tokens and H is the target's hidden size.

- SpecForge 0.2.0 saves `.ckpt` or `.ckpt.gz` files. They contain input_ids [N], loss_mask [N], aux_hidden_state
  [1, N, taps × H], and hidden_state [1, N, H], which is the last layer's state after the final norm. For DFlash
  and DSpark, the last two are named hidden_states and target_last_hidden_states, and DFlash has no last state.
- vLLM saves `.safetensors` files. They contain token_ids [N] and hidden_states [N, layers, H].
- speculators 0.9.0 captures with vLLM, and adds the last layer's state, before the final norm, after the aux hidden
  states. Its loss masks are in a folder of Arrow files that the `datasets` package wrote, with the columns input_ids
  and loss_mask. The states for row i are in that folder's hidden_states/hs_i.safetensors.
"""

import gzip
import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from eagle3_spec.commands.probe.target_tables import TargetTables
from eagle3_spec.commands.probe.trace import Trace
from eagle3_spec.errors import CannotCheckError, MissingPackageError, UsageError
from eagle3_spec.io.locate import Location, unchanged
from eagle3_spec.io.sources.base import Progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, listing, show

_MAX_FILES = 256
_MAX_TOKENS = 32_768
_SUFFIXES = (".ckpt", ".ckpt.gz", ".safetensors")
_SPECFORGE_KEYS = ("input_ids", "loss_mask", "aux_hidden_state", "hidden_state")
_SPECFORGE_BLOCK_KEYS = ("input_ids", "loss_mask", "hidden_states", "target_last_hidden_states")
_VLLM_KEYS = ("token_ids", "hidden_states")
_SPECULATORS_FILE = re.compile(r"hs_([0-9]{1,12})\.safetensors")
_DATASET_INDEX = "state.json"
_CAPTURE_AGAIN = "Capture the hidden states again."

DatasetRow = dict[str, list[int]]


@dataclass(frozen=True)
class _Capture:
    tokens: Tensor
    loss_mask: Tensor
    """True for the tokens of the answer."""
    states: Tensor
    """The aux hidden states, of the shape [N, taps, H]."""
    final_state: Tensor | None
    """The last layer's state after the final norm, if the file has that layer."""


class CapturedTarget:
    """A folder of captured files, which replaces running the target. Notes for the report are added to `notes`."""

    def __init__(self, folder: Path, spec: TargetSpec, tables: TargetTables, notes: list[str]) -> None:
        paths = folder.rglob("*") if folder.is_dir() else [folder]
        all_files = sorted(path for path in paths if path.is_file() and path.name.endswith(_SUFFIXES))
        if not all_files:
            problem = "contains no captured hidden states" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {problem}. Pass a folder of {' or '.join(_SUFFIXES)} files.")
        self.files = all_files[:: math.ceil(len(all_files) / _MAX_FILES)]
        self._spec = spec
        self._tables = tables
        self._notes = notes
        self._dataset_rows = _find_dataset_rows(self.files)
        if len(self.files) < len(all_files):
            self._note(f"The probe used an evenly spaced sample of {len(self.files)} of the {len(all_files):,} files.")

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def traces(self, taps: Taps, draft_vocab: Tensor, progress: Progress) -> Iterator[Trace]:
        """Yield a trace for each file that has an answer. `taps` lists the layers in the files, in their order."""
        for done, path in enumerate(self.files):
            progress("Probing", done, len(self.files))
            source = LocalSource(path.parent)
            with unchanged(Location(str(path.parent), source)):
                capture = self._read(source.path(path.name), taps)
            if capture.loss_mask[1:].any():
                yield self._trace(capture, taps, draft_vocab)

    def _read(self, path: Path, taps: Taps) -> _Capture:
        tensors = _load_tensors(path)
        if all(key in tensors for key in _SPECFORGE_KEYS):
            return self._read_specforge(path, tensors, _SPECFORGE_KEYS, taps)
        if all(key in tensors for key in _SPECFORGE_BLOCK_KEYS[:-1]):
            return self._read_specforge(path, tensors, _SPECFORGE_BLOCK_KEYS, taps)
        if all(key in tensors for key in _VLLM_KEYS):
            return self._read_vllm(path, tensors, taps)
        raise UsageError(
            f"{path} is not a file of captured hidden states. Such a file contains SpecForge's "
            f"{listing(_SPECFORGE_KEYS)}, or vLLM's {listing(_VLLM_KEYS)}."
        )

    def _read_specforge(self, path: Path, tensors: dict[str, Tensor], keys: tuple[str, ...], taps: Taps) -> _Capture:
        all_tokens, loss_mask, aux_states = (tensors[key] for key in keys[:-1])
        final_state = tensors.get(keys[-1])
        tokens, states = self._check_and_truncate(path, all_tokens, aux_states, (len(taps),))
        length = all_tokens.numel()
        has_whole_state = final_state is None or final_state.numel() == length * self._spec.hidden_size
        if loss_mask.numel() != length or not has_whole_state:
            raise UsageError(f"In {path}, loss_mask or {keys[-1]} does not have one entry for each token.")
        if final_state is not None:
            final_state = final_state.reshape(length, -1)[: len(tokens)]
            _require_finite(path, final_state)
        return _Capture(tokens, loss_mask.flatten()[: len(tokens)] != 0, states, final_state)

    def _read_vllm(self, path: Path, tensors: dict[str, Tensor], taps: Taps) -> _Capture:
        all_tokens = tensors["token_ids"].flatten()
        layer_counts = (len(taps), len(taps) + 1)  # speculators adds the last layer
        tokens, states = self._check_and_truncate(path, all_tokens, _dequantised_states(path, tensors), layer_counts)
        has_last_layer = states.shape[1] > len(taps) or taps[-1] == self._spec.layers
        final_state = self._tables.apply_final_norm(states[:, -1]) if has_last_layer else None
        loss_mask = self._dataset_loss_mask(path, all_tokens)[: len(tokens)]
        return _Capture(tokens, loss_mask, states[:, : len(taps)], final_state)

    def _dataset_loss_mask(self, path: Path, tokens: Tensor) -> Tensor:
        """Return the loss mask from the speculators dataset. Without a dataset, every token is scored."""
        if (row := self._dataset_rows.get(path)) is None:
            self._note(
                "The results are probably too low, because the prompt tokens were scored too. The captured files have "
                "no loss mask, and they are not inside a speculators dataset."
            )
            return torch.ones_like(tokens, dtype=torch.bool)
        if row["input_ids"] != tokens.tolist() or len(row["loss_mask"] or ()) != len(tokens):
            raise UsageError(f"The tokens in {path} differ from its row in the speculators dataset. {_CAPTURE_AGAIN}")
        self._note("Only the answer tokens were scored, using the loss masks in the speculators dataset.")
        return torch.tensor(list(map(bool, row["loss_mask"])))

    def _check_and_truncate(
        self, path: Path, tokens: Tensor, states: Tensor, layer_counts: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Check the file against the target, and return its first tokens and their states [N, layers, H]."""
        tokens = tokens.flatten()
        hidden_size = self._spec.hidden_size
        if tokens.is_floating_point() or not len(tokens) or tokens.min() < 0 or tokens.max() >= self._spec.vocab_size:
            raise UsageError(f"{path} contains token ids that the target does not have. Check --target.")
        valid_sizes = [len(tokens) * layers * hidden_size for layers in layer_counts]
        if not states.is_floating_point() or states.numel() not in valid_sizes:
            raise UsageError(
                f"{path} contains hidden states of the shape {show(list(states.shape))}, but should contain "
                f"{layer_counts[0]} hidden states of size {hidden_size} for each of its {len(tokens)} tokens."
            )
        if len(tokens) > _MAX_TOKENS:
            self._note(f"Long sequences were cut to their first {_MAX_TOKENS:,} tokens.")
        states = states.reshape(len(tokens), -1, hidden_size)[:_MAX_TOKENS]
        _require_finite(path, states)
        return tokens[:_MAX_TOKENS].long(), states

    def _trace(self, capture: _Capture, taps: Taps, draft_vocab: Tensor) -> Trace:
        scored = capture.loss_mask[1:].clone()
        first_row = int(scored.int().argmax())
        if capture.final_state is not None and self._tables.head is not None:
            self._note("The target's probabilities were computed from its lm_head and its captured last hidden state.")
            predictions, probabilities = self._tables.predict(capture.final_state[first_row + 1 :], draft_vocab)
        else:
            missing = "last hidden state was not captured" if capture.final_state is None else "lm_head is unavailable"
            self._note(
                f"There is no overlap value, because the target's {missing}. The draft was compared with the next "
                "token of the text instead of the target's prediction."
            )
            predictions = capture.tokens[first_row + 2 :]
            probabilities = None
        embeds = self._tables.embed(capture.tokens)
        states = capture.states.transpose(0, 1)
        return Trace(capture.tokens, scored, torch.tensor(taps), states, predictions, embeds, probabilities)


def _require_finite(path: Path, states: Tensor) -> None:
    if not states.float().isfinite().all():
        raise UsageError(f"{path} contains NaN or infinite values. {_CAPTURE_AGAIN}")


def _dequantised_states(path: Path, tensors: dict[str, Tensor]) -> Tensor:
    """Return the hidden states of a vLLM file. speculators can store them in FP8, with one scale for each token."""
    states = tensors["hidden_states"]
    scales = tensors.get("hidden_states_scales")
    if scales is None and states.itemsize > 1:
        return states
    one_per_token = (*states.shape[:1], *[1] * (states.dim() - 1))
    if scales is None or scales.shape != one_per_token:
        raise UsageError(f"{path} contains quantised hidden states, but no scale for each token. {_CAPTURE_AGAIN}")
    return states.float() * scales.float()


def _load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            # load_file would memory-map the file, and the process would crash if the file were then truncated.
            return load(path.read_bytes())
        stream = io.BytesIO(gzip.decompress(path.read_bytes())) if path.suffix == ".gz" else path
        loaded = torch.load(stream, map_location="cpu", weights_only=True)
    except MemoryError:
        raise CannotCheckError(f"{path} does not fit in memory.") from None
    except Exception as error:  # gzip, safetensors and torch each raise their own errors
        raise UsageError(
            f"{path} cannot be read as tensors ({clip(type(error).__name__)}). Capture it again, or remove the file."
        ) from None
    if not isinstance(loaded, dict):
        return {}
    return {key: value for key, value in loaded.items() if isinstance(value, Tensor)}


def _find_dataset_rows(files: list[Path]) -> dict[Path, DatasetRow]:
    """Return the dataset row for each captured file that is inside a speculators dataset."""
    files_by_dataset: dict[Path, dict[int, Path]] = {}
    for file in files:
        match = _SPECULATORS_FILE.fullmatch(file.name)
        if match and (dataset := next(filter(_is_dataset, file.absolute().parents[:2]), None)):
            files_by_dataset.setdefault(dataset, {})[int(match[1])] = file
    rows: dict[Path, DatasetRow] = {}
    for dataset, files_by_row in files_by_dataset.items():
        rows |= _read_dataset_rows(dataset, files_by_row)
    return rows


def _is_dataset(folder: Path) -> bool:
    return (folder / _DATASET_INDEX).is_file() and (folder / "dataset_info.json").is_file()


def _read_dataset_rows(dataset: Path, files_by_row: dict[int, Path]) -> dict[Path, DatasetRow]:
    rows = {}
    rows_read = 0
    try:
        for batch in _arrow_batches(dataset):
            for index, file in files_by_row.items():
                if rows_read <= index < rows_read + len(batch):
                    rows[file] = batch.slice(index - rows_read, 1).to_pylist()[0]
            rows_read += len(batch)
            if len(rows) == len(files_by_row):
                return rows
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"The loss masks in the dataset {dataset} cannot be read ({clip(str(error))}). Prepare the dataset again, "
            "or move the captured files out of its folder."
        ) from None
    last_file = files_by_row[max(files_by_row)].name
    raise UsageError(
        f"The dataset {dataset} has {rows_read:,} rows, so it has no row for {last_file}. {_CAPTURE_AGAIN}"
    )


def _arrow_batches(dataset: Path) -> Iterator[Any]:
    try:
        from pyarrow import ipc  # type: ignore[import-untyped]
    except ImportError:
        raise MissingPackageError(
            f"Reading the loss masks in {dataset} needs pyarrow. Run `pip install pyarrow`."
        ) from None
    for entry in json.loads((dataset / _DATASET_INDEX).read_bytes())["_data_files"]:
        with (dataset / Path(entry["filename"]).name).open("rb") as file:
            yield from (batch.select(["input_ids", "loss_mask"]) for batch in ipc.open_stream(file))
