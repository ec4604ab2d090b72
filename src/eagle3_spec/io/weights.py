"""Pick a folder's weights files in the same way as the engines, and list the tensors in them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eagle3_spec.algorithms import is_draft_name
from eagle3_spec.io.containers import CONTAINERS, SAFETENSORS, Container, container_of, holds_config
from eagle3_spec.io.containers.base import Checksum, Contents
from eagle3_spec.io.containers.specforge import is_specforge_state
from eagle3_spec.io.faults import EXPORT_HINT, FileFault, UnsupportedFile, over_limit
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.sources.base import Source
from eagle3_spec.report.validation import Severity
from eagle3_spec.spec.tensors.stored import MAX_TENSORS, StoredTensor
from eagle3_spec.spec.training_record import TrainingRecord
from eagle3_spec.spec.vocab import MAP_FILES
from eagle3_spec.wording import clip, count, listing, names_are

MAX_INDEX_BYTES = 64_000_000
_SKIPPED_BY_ENGINES = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
_TRAINING_STATE = re.compile(r"training_state.*\.pt|.*(optim|scheduler|model)_state.*\.pt|.*\.(distcp|ckpt)")
# The files that a trainer saves next to the weights, so that it can resume.
_OPTIMISER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state)[^/]*\.(pt|pth|bin)")
_EXPORTED_WEIGHTS = re.compile(r"(?:pytorch_)?model(?:-[0-9]+-of-[0-9]+)?\.(?:safetensors|bin|pt)(?:\.index\.json)?")
_SHARD = re.compile(r"(?P<prefix>.*-)(?P<number>[0-9]{5})(?P<suffix>-of-(?P<total>[0-9]{5})\..*)")
_SAVE_AGAIN = "Save the checkpoint again, so that the index and the shards agree."
_COPY_ALL = "Download or copy every shard."
_MOVE_OUT = "Move the file that does not belong to the draft out of the folder."


@dataclass
class Weights:
    """A draft's weights files, the tensors in them, and any problems with the files."""

    container: Container
    files: list[str] = field(default_factory=list)
    """The files that the engines load."""
    index: str | None = None
    """The name of the shard index, if there is one."""
    listed: set[str] = field(default_factory=set)
    """The names of the tensors that the shard index lists."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    shadowed: list[StoredTensor] = field(default_factory=list)
    """Extra tensors that an engine also loads: duplicates, and tensors in files that do not belong to the draft."""
    faults: list[FileFault] = field(default_factory=list)
    complete: bool = True
    """False if a file could not be read, so that a tensor which is not listed here may still exist."""
    unsupported: str | None = None
    """The reason why this package cannot read the weights, although they may be valid."""
    metadata: dict[str, str] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)
    config: dict[str, Any] | None = None
    """The config, if the weights file holds it."""
    training: TrainingRecord | None = None

    def add_unreadable(self, fault: FileFault) -> None:
        self.faults.append(fault)
        self.complete = False


def is_weight_file(name: str) -> bool:
    # The engines' glob patterns skip hidden files, such as the ._ files that macOS writes.
    return container_of(name) is not None and name not in _SKIPPED_BY_ENGINES and not name.startswith(".")


def is_training_state(name: str) -> bool:
    """Return whether this is a raw training checkpoint, which holds both the weights and the trainer's state."""
    return _TRAINING_STATE.fullmatch(name) is not None


def is_exported_weights(name: str) -> bool:
    """Return whether this is a draft's weights file. A run also saves other tensor files, such as a vocabulary map."""
    return _EXPORTED_WEIGHTS.fullmatch(name) is not None


def read_contents(source: Source, name: str) -> Contents:
    container = container_of(name)
    assert container is not None  # callers pick their files with is_weight_file
    return container.read(source, name)


def read_weights(source: Source, chosen: str | None = None) -> Weights:
    """Read the headers of the draft's weights files. `chosen` is the weights file that the user named, if any."""
    container, files = _files_to_load(source, chosen)
    weights = Weights(container)
    try:
        weight_map = _read_index(source, weights)
        if weight_map is not None and (chosen is None or chosen in weight_map.values()):
            _read_with_index(source, weights, weight_map, files)
        elif files:
            _read_without_index(source, weights, files, chosen)
        else:
            weights.add_unreadable(_no_weights(source))
    except FileFault as fault:
        weights.add_unreadable(fault)
    # A single-file model is usually published next to other versions of itself, so those are not reported here.
    if files and not container.holds_config and not weights.training:
        weights.faults += _report_other_weights(source, container, files)
    # Do not blame the draft for files that are missing from the Hub's cache. They may never have been downloaded.
    missing = [fault for fault in weights.faults if fault.kind in ("weights-missing", "shard-index")]
    if source.may_lack_files and not weights.complete and missing:
        weights.faults = [fault for fault in weights.faults if fault not in missing]
        weights.unsupported = "Some weights are not in the Hub's cache, and offline mode (HF_HUB_OFFLINE) is on."
    return weights


def _report_other_weights(source: Source, container: Container, loaded: list[str]) -> Iterator[FileFault]:
    """Yield a fault for each other set of weights in the folder, to say that it was not checked."""
    unchecked = [name for name in _model_files(source) if name not in loaded]
    if single_files := [name for name in unchecked if holds_config(name)]:
        yield not_checked_note(single_files)
    if others := [name for name in unchecked if not holds_config(name) and not _OPTIMISER_STATE.fullmatch(name)]:
        why = "The engines prefer safetensors, but the original EAGLE code prefers pytorch_model.bin."
        message = f"{names_are(others)} next to the {container.suffix} weights, and not checked. {why}"
        yield _stray(others[0], message, "warning", hint="Publish only one set of weights.")


def not_checked_note(names: Sequence[str]) -> FileFault:
    hint = "To check another file, give its path as the source."
    return _stray(names[0], f"{names_are(names)} in the folder too, and not checked.", "note", hint=hint)


def nested_checkpoints_note(subfolders: Sequence[str]) -> FileFault:
    message = f"This folder also has other checkpoints, which this report does not cover: {listing(subfolders, 8)}."
    hint = "Leave them out of a release, as `eagle3-spec fix` does. `eagle3-spec validate` reports on each separately."
    return FileFault("stray-weights", None, message, hint, severity="note", fatal=False)


def single_file_models(source: Source, prefer_draft: bool) -> list[str]:
    """Return the folder's single-file models (such as GGUF files), or nothing if it also has other weights.

    A draft comes first if `prefer_draft` is true, and otherwise a target. If no file is of that kind and the folder
    has a config.json, return an empty list, so that the folder counts as a checkpoint whose weights are missing.
    """
    names = _model_files(source)
    has_config = "config.json" in source.names
    has_index = any(container.index_name in source.names for container in CONTAINERS)
    if has_index or any(not holds_config(name) for name in names):
        return []
    if len(names) == 1 and not has_config:
        return names
    preferred = next((name for name in names if is_single_file_draft(source, name) == prefer_draft), None)
    return [] if preferred is None and has_config else sorted(names, key=lambda name: name != preferred)


def is_single_file_draft(source: Source, name: str) -> bool:
    try:
        return read_contents(source, name).is_draft
    except (FileFault, UnsupportedFile):
        return True  # validating the file then reports why it cannot be read


def unsafe_pickles(source: Source, chosen: str | None, already_read: list[str]) -> list[FileFault]:
    """Return a fault for each unsafe pickle that some loader would open, even if it is not part of the draft."""
    _, loaded = _files_to_load(source, chosen)
    if any(name.endswith(".pt") and not is_specforge_state(name) for name in loaded):
        loaded += MAP_FILES  # the engines then load every .pt file
    faults = []
    for name in source.names:
        container = container_of(name)
        if container and container.pickled and name in (*loaded, container.usual_name) and name not in already_read:
            try:
                container.read(source, name)
            except FileFault as fault:
                if fault.kind == "unsafe-pickle":
                    faults.append(replace(fault, fatal=name in loaded))
            except UnsupportedFile:
                continue
    return faults


def _model_files(source: Source) -> list[str]:
    """Return the weights files, without separate vocabulary maps and raw training checkpoints."""
    return list(filter(_is_model_file, source.names))


def _is_model_file(name: str) -> bool:
    return is_weight_file(name) and name not in MAP_FILES and not is_training_state(name)


def has_model_files(names: Iterable[str]) -> bool:
    """Return whether a checkpoint's folder has weights that an engine would load, under any name."""
    return any(_is_model_file(name) and not _OPTIMISER_STATE.fullmatch(name) for name in names)


def _files_to_load(source: Source, chosen: str | None) -> tuple[Container, list[str]]:
    """Return the file format and the files that the engines load: all files of the first format that is present."""
    if chosen and (container := container_of(chosen)) and (container.holds_config or is_specforge_state(chosen)):
        return container, [chosen]
    names = [name for name in _model_files(source) if not holds_config(name)]
    if chosen and chosen not in names:
        names.append(chosen)
    for container in CONTAINERS:
        files = [name for name in names if container_of(name) is container]
        if (files or container.index_name in source.names) and (chosen is None or chosen in files):
            return container, files
    return SAFETENSORS, []


def _no_weights(source: Source) -> FileFault:
    if training_files := [name for name in source.names if is_training_state(name)]:
        message = f"This is a raw training checkpoint ({listing(training_files)}), with no exported weights."
        return FileFault("weights-missing", training_files[0], message, EXPORT_HINT)
    message = f"There are no weights: no file ends in {' or '.join(container.suffix for container in CONTAINERS)}."
    if ignored := [name for name in source.names if name.endswith(".pth")]:
        message += f" SGLang and vLLM do not load {listing(ignored)}."
    hint = "Add model.safetensors. To check only the config, give the path of config.json, or add --depth config."
    return FileFault("weights-missing", None, message, hint)


def _read_index(source: Source, weights: Weights) -> dict[str, str] | None:
    """Return the shard index's map from tensor names to files, or None if there is no index."""
    if (index := weights.container.index_name) is None or index not in source.names:
        return None
    weights.index = index
    document = read_json(source, index, MAX_INDEX_BYTES, max_values=2 * MAX_TENSORS)
    weights.faults += document.faults
    weight_map = document.data.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or {type(file) for file in weight_map.values()} != {str}:
        raise FileFault("shard-index", index, f"{index} has no weight_map from tensor names to files.", _SAVE_AGAIN)
    if len(weight_map) > MAX_TENSORS:
        raise over_limit(index, "lists too many tensors", f"{MAX_TENSORS:,}")
    return weight_map


def _read_file(source: Source, weights: Weights, name: str) -> list[StoredTensor] | None:
    """Record the file and its problems in `weights`. Return its tensors, or None if it cannot be read."""
    weights.files.append(name)
    try:
        contents = read_contents(source, name)
    except FileFault as fault:
        weights.add_unreadable(fault)
        return None
    except UnsupportedFile as error:
        weights.unsupported = str(error)
        weights.complete = False
        return None
    weights.faults += contents.faults
    weights.checksums += contents.checksums
    weights.metadata = weights.metadata or contents.metadata
    weights.config = contents.config
    weights.training = contents.training
    if len(weights.tensors) + len(weights.shadowed) + len(contents.tensors) > MAX_TENSORS:
        raise over_limit(name, "adds too many tensors", f"{MAX_TENSORS:,}")
    return contents.tensors


def _add_tensors(weights: Weights, tensors: list[StoredTensor]) -> list[str]:
    """Add the tensors to `weights`, and return the names of those that an earlier file also has."""
    duplicates = [tensor for tensor in tensors if weights.tensors.setdefault(tensor.name, tensor) is not tensor]
    weights.shadowed += duplicates
    return [tensor.name for tensor in duplicates]


def _read_with_index(source: Source, weights: Weights, weight_map: dict[str, str], files: list[str]) -> None:
    def report_mismatch(names: list[str], problem: str) -> None:
        # This is not fatal, because the engines read only the file names from an index.
        message = f"{names_are(names)} {problem}."
        weights.faults.append(FileFault("shard-index", weights.index, message, _SAVE_AGAIN, tensors=names, fatal=False))

    weights.listed = set(weight_map)
    shards = sorted(set(weight_map.values()))
    present = set(source.names)
    if missing_shards := [shard for shard in shards if shard not in present]:
        is_stale_index = missing_shards == shards and weights.container.usual_name in files
        weights.add_unreadable(_missing_shards_fault(weights, missing_shards, is_stale_index))
    tensors_in_shard: dict[str, set[str]] = {}
    for shard in sorted(set(shards) & present):
        if (tensors := _read_file(source, weights, shard)) is not None:
            tensors_in_shard[shard] = {tensor.name for tensor in tensors}
            if duplicates := _add_tensors(weights, tensors):
                report_mismatch(duplicates, f"duplicated: stored in {shard} and in another shard")
    in_readable_shards = ((name, shard) for name, shard in weight_map.items() if shard in tensors_in_shard)
    if not_found := [name for name, shard in in_readable_shards if name not in tensors_in_shard[shard]]:
        report_mismatch(not_found, f"missing from the shard that {weights.index} points to")
        weights.complete = weights.complete and all(name in weights.tensors for name in not_found)
    elif unlisted := [name for name in weights.tensors if name not in weight_map]:
        report_mismatch(unlisted, f"stored in a shard, but not listed in {weights.index}")
    if not missing_shards and (strays := [name for name in files if name not in shards]):
        message = f"{names_are(strays)} not in the index and not checked."
        message += " TensorRT-LLM ignores the index and loads every file."
        weights.faults.append(_stray(strays[0], message, "warning"))


def _missing_shards_fault(weights: Weights, missing: list[str], is_stale_index: bool) -> FileFault:
    if paths := [shard for shard in missing if "/" in shard or "\\" in shard]:
        message = f"{weights.index} lists paths, which may lead outside its own folder: {listing(paths)}."
        return FileFault("shard-index", weights.index, message, "List only file names in the index, without folders.")
    hint = "Delete the index if it is left over from an earlier save." if is_stale_index else _COPY_ALL
    return FileFault(
        "shard-index", weights.index, f"{names_are(missing)} listed in {weights.index}, but missing.", hint
    )


def _read_without_index(source: Source, weights: Weights, files: list[str], chosen: str | None) -> None:
    usual_name = weights.container.usual_name
    # The draft's own file is read first, so that any duplicate tensors are blamed on the other files.
    for name in sorted(files, key=lambda name: (name != chosen, name != usual_name, name)):
        tensors = _read_file(source, weights, name) or []
        may_be_stray = name not in (chosen, usual_name)
        if may_be_stray and not tensors and usual_name in files:
            _report_as_stray(weights, name)
        names = [tensor.name for tensor in tensors]
        if may_be_stray and len(files) > 1 and names and not any(map(is_draft_name, names)):
            weights.shadowed += tensors
            message = f"{name} has no draft tensors, only {listing(names)}. vLLM loads this file too, and fails."
            weights.faults.append(_stray(name, message, "warning", names))
        elif duplicates := _add_tensors(weights, tensors):
            first_file = clip(weights.tensors[duplicates[0]].file)
            problem = f"{name} repeats {count(len(duplicates), 'tensor')} of {first_file}."
            message = f"{problem} Without an index, the engines load both files, and one silently overwrites the other."
            weights.faults.append(_stray(name, message, "error", duplicates))
    if missing := _missing_shards_by_name(files):  # not fatal: without an index, the engines do not notice
        weights.add_unreadable(FileFault("shard-index", None, f"{names_are(missing)} missing.", _COPY_ALL, fatal=False))


def _report_as_stray(weights: Weights, name: str) -> None:
    """Report an unreadable file next to the draft's own weights as a file to remove, and not as one to repair."""
    fault = weights.faults[-1] if weights.faults else None
    if fault and fault.file == name and fault.kind not in ("unsafe-pickle", "limit-exceeded"):
        message = f"{name} has no readable weights. The engines would load it together with the draft, and fail."
        weights.faults[-1] = FileFault("stray-weights", name, message, _MOVE_OUT)


def _missing_shards_by_name(files: list[str]) -> list[str]:
    """Return the missing shards, using the total in names such as model-00001-of-00002.safetensors."""
    shards = [match for name in files if (match := _SHARD.fullmatch(name))]
    if len(shards) < len(files):
        return []
    prefix, suffix, total = shards[0].group("prefix", "suffix", "total")
    first = min(1, *(int(shard["number"]) for shard in shards))  # some tools count from 0
    expected = [f"{prefix}{number:05}{suffix}" for number in range(first, first + int(total))]
    return [name for name in expected if name not in files]


def _stray(file: str, message: str, severity: Severity, names: Sequence[str] = (), hint: str = _MOVE_OUT) -> FileFault:
    """Describe a stray file: a weights file in the draft's folder that does not belong to the draft."""
    return FileFault("stray-weights", file, message, hint, tensors=names, severity=severity, fatal=False)
