"""Pick a folder's weight files as the engines do, and gather their tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eagle3_spec.algorithms import gguf_architecture, is_draft_name
from eagle3_spec.io.containers import CONTAINERS, SAFETENSORS, Container, container_of, holds_config
from eagle3_spec.io.containers.base import Checksum, Contents
from eagle3_spec.io.faults import EXPORT_HINT, FileFault, UnsupportedFile, over_limit
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.sources.base import Source
from eagle3_spec.report.validation import Severity
from eagle3_spec.spec.tensors.stored import MAX_TENSORS, StoredTensor
from eagle3_spec.spec.vocab import MAP_FILES
from eagle3_spec.wording import are, clip, count, listing

MAX_INDEX_BYTES = 64_000_000
_SKIPPED_BY_ENGINES = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
_TRAINING_STATE = re.compile(r"training_state.*\.pt|.*(optim|scheduler|model)_state.*\.pt|.*\.(distcp|ckpt)")
_OPTIMISER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state)[^/]*\.(pt|pth|bin)")
_SHARD = re.compile(r"(.*-)([0-9]{5})(-of-([0-9]{5})\..*)")
_REBUILD = "Save the checkpoint again, so that the index and the shards agree."
_COPY_ALL = "Download or copy every shard."
_NAME_IT = "To check one, give that file as the source."
_MOVE_OUT = "Move the file that does not belong out of the folder."


@dataclass
class Weights:
    container: Container
    files: list[str] = field(default_factory=list)
    """The files that the engines load."""
    index: str | None = None
    listed: set[str] = field(default_factory=set)
    """The tensors that the index names."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    shadowed: list[StoredTensor] = field(default_factory=list)
    """Tensors that an engine also loads, from files that are no part of the draft."""
    faults: list[FileFault] = field(default_factory=list)
    complete: bool = True
    """False if a file could not be read, so that a tensor which is not listed here may still exist."""
    unsupported: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)
    config: dict[str, Any] | None = None
    """From a file that holds the config too."""

    def add_unreadable(self, fault: FileFault) -> None:
        self.faults.append(fault)
        self.complete = False


def is_weight_file(name: str) -> bool:
    # The engines' patterns skip hidden files, such as the ._ companions that macOS writes.
    return container_of(name) is not None and name not in _SKIPPED_BY_ENGINES and not name.startswith(".")


def is_optimiser_state(name: str) -> bool:
    """What a trainer saves beside the weights in order to resume."""
    return _OPTIMISER_STATE.fullmatch(name) is not None


def is_training_state(name: str) -> bool:
    """Whether this is a raw training checkpoint, which holds the weights together with the trainer's state."""
    return _TRAINING_STATE.fullmatch(name) is not None


def read_contents(source: Source, name: str) -> Contents:
    container = container_of(name)
    assert container is not None  # callers pick their files with is_weight_file
    return container.read(source, name)


def read_weights(source: Source, chosen: str | None = None) -> Weights:
    """`chosen` is a weights file that the user named, which then counts as the draft."""
    container, group = _group(source, chosen)
    weights = Weights(container)
    try:
        weight_map = _weight_map(source, weights)
        if weight_map is not None and (chosen is None or chosen in weight_map.values()):
            _read_indexed(source, weights, weight_map, group)
        elif group:
            _read_unindexed(source, weights, group, chosen)
        else:
            weights.add_unreadable(_no_weights(source))
    except FileFault as fault:
        weights.add_unreadable(fault)
    weights.faults += _unchecked(source, container, group) if group else []
    if source.partial and not weights.complete:
        _drop_faults_of_partial_cache(weights)
    return weights


def _unchecked(source: Source, container: Container, group: list[str]) -> list[FileFault]:
    """The other sets of weights in the folder. A GGUF is usually published beside its source or its other sizes."""
    others, faults = [name for name in _candidates(source) if name not in group], []
    if container.holds_config:
        return []
    if single_files := [name for name in others if holds_config(name)]:
        faults.append(not_checked(single_files))
    if others := [name for name in others if name not in single_files and not is_optimiser_state(name)]:
        why = "The engines prefer safetensors, but the original EAGLE code prefers pytorch_model.bin."
        message = f"{are(others)} beside the {container.suffix} weights, and was not checked. {why}"
        faults.append(_stray(others[0], message, "warning", hint="Publish one set of weights."))
    return faults


def not_checked(names: Sequence[str]) -> FileFault:
    return _stray(names[0], f"{are(names)} in the folder too, and not checked.", "note", hint=_NAME_IT)


def not_covered_by_report(subfolders: Sequence[str]) -> FileFault:
    message = f"This folder holds other checkpoints too, which this report does not cover: {listing(subfolders, 8)}."
    hint = "Keep them out of a release, as `eagle3-spec fix` does. The command `validate` gives each its own report."
    return FileFault("stray-weights", None, message, hint, severity="note", fatal=False)


def single_file_models(source: Source, of_draft: bool) -> list[str]:
    """The GGUFs of a folder that has no other weights, with a draft's or a target's first, as is asked for.

    Beside a config.json, they count only if that first one is what is asked for.
    """
    names, has_config = _candidates(source), "config.json" in source.names
    has_index = any(container.index_name in source.names for container in CONTAINERS)
    if has_index or any(not holds_config(name) for name in names):
        return []
    if len(names) == 1 and not has_config:
        return names
    first = next((name for name in names if is_single_file_draft(source, name) == of_draft), None)
    return [] if first is None and has_config else sorted(names, key=lambda name: name != first)


def is_single_file_draft(source: Source, name: str) -> bool:
    try:
        return gguf_architecture(read_contents(source, name).config or {}) is not None
    except (FileFault, UnsupportedFile):
        return True  # so that its fault is reported


def _drop_faults_of_partial_cache(weights: Weights) -> None:
    """A file that the Hub's cache lacks may never have been downloaded, which is no fault of the draft."""
    absences = [fault for fault in weights.faults if fault.kind in ("weights-missing", "shard-index")]
    if absences:
        weights.faults = [fault for fault in weights.faults if fault not in absences]
        weights.unsupported = "The Hub's cache lacks some of the weights, and offline mode (HF_HUB_OFFLINE) is on."


def unsafe_pickles(source: Source, chosen: str | None, done: list[str]) -> list[FileFault]:
    """Check the pickles that any loader would open, even those that are not the draft. Skip the files in `done`."""
    faults, group = [], _group(source, chosen)[1]
    group += MAP_FILES if any(name.endswith(".pt") for name in group) else ()
    for name in source.names:
        container = container_of(name)
        if container and container.pickled and name in (*group, container.usual_name) and name not in done:
            try:
                container.read(source, name)
            except FileFault as fault:
                faults += [replace(fault, fatal=name in group)] if fault.kind == "unsafe-pickle" else []
            except UnsupportedFile:
                continue
    return faults


def _candidates(source: Source) -> list[str]:
    names = (name for name in source.names if is_weight_file(name) and name not in MAP_FILES)
    return [name for name in names if not is_training_state(name)]


def _group(source: Source, chosen: str | None) -> tuple[Container, list[str]]:
    """The engines take the first container that the folder has, and load every file of it."""
    if chosen and (container := container_of(chosen)) and container.holds_config:
        return container, [chosen]
    names = dict.fromkeys([*(name for name in _candidates(source) if not holds_config(name)), chosen or ""])
    for container in CONTAINERS:
        group = [name for name in names if container_of(name) is container]
        if (group or container.index_name in source.names) and (chosen is None or chosen in group):
            return container, group
    return SAFETENSORS, []


def _no_weights(source: Source) -> FileFault:
    if raw := [name for name in source.names if is_training_state(name)]:
        message = f"This is a raw training checkpoint ({listing(raw)}), with no exported weights."
        return FileFault("weights-missing", raw[0], message, EXPORT_HINT)
    message = f"There are no weights: no file ends in {' or '.join(item.suffix for item in CONTAINERS)}."
    if others := [name for name in source.names if name.endswith(".pth")]:
        message += f" SGLang and vLLM do not pick up {listing(others)}."
    hint = "Add model.safetensors. For the config alone, give config.json itself, or validate with --depth config."
    return FileFault("weights-missing", None, message, hint)


def _weight_map(source: Source, weights: Weights) -> dict[str, str] | None:
    if (index := weights.container.index_name) is None or index not in source.names:
        return None
    weights.index = index
    document = read_json(source, index, MAX_INDEX_BYTES, max_values=2 * MAX_TENSORS)
    weights.faults += document.faults
    weight_map = document.data.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or {type(file) for file in weight_map.values()} != {str}:
        raise FileFault("shard-index", index, f"{index} has no weight_map from tensor names to files.", _REBUILD)
    if len(weight_map) > MAX_TENSORS:
        raise over_limit(index, "lists too many tensors", f"{MAX_TENSORS:,}")
    return weight_map


def _open(source: Source, weights: Weights, name: str) -> list[StoredTensor] | None:
    weights.files.append(name)
    try:
        contents = read_contents(source, name)
    except FileFault as fault:
        weights.add_unreadable(fault)
        return None
    except UnsupportedFile as error:
        weights.unsupported, weights.complete = str(error), False
        return None
    weights.faults += contents.faults
    weights.checksums += contents.checksums
    weights.metadata, weights.config = weights.metadata or contents.metadata, contents.config
    if len(weights.tensors) + len(weights.shadowed) + len(contents.tensors) > MAX_TENSORS:
        raise over_limit(name, "brings too many tensors", f"{MAX_TENSORS:,}")
    return contents.tensors


def _add(weights: Weights, tensors: list[StoredTensor]) -> list[str]:
    """Add the tensors, and name those that an earlier file has too."""
    again = [tensor for tensor in tensors if weights.tensors.setdefault(tensor.name, tensor) is not tensor]
    weights.shadowed += again
    return [tensor.name for tensor in again]


def _read_indexed(source: Source, weights: Weights, weight_map: dict[str, str], group: list[str]) -> None:
    def mismatch(names: list[str], fault: str) -> None:
        message = f"{are(names)} {fault}."  # the engines read only the file names from an index, and load on
        weights.faults.append(FileFault("shard-index", weights.index, message, _REBUILD, tensors=names, fatal=False))

    weights.listed = set(weight_map)
    shards, present = sorted(set(weight_map.values())), set(source.names)
    if absent := [shard for shard in shards if shard not in present]:
        weights.add_unreadable(
            _absent_shards(weights, absent, absent == shards and weights.container.usual_name in group)
        )
    held: dict[str, set[str]] = {}
    for shard in sorted(set(shards) & present):
        if (tensors := _open(source, weights, shard)) is not None:
            held[shard] = {tensor.name for tensor in tensors}
            if repeated := _add(weights, tensors):
                mismatch(repeated, f"duplicated: stored in {shard} and in another shard")
    if lacking := [name for name, shard in weight_map.items() if shard in held and name not in held[shard]]:
        mismatch(lacking, f"missing from the shard that {weights.index} names for it")
        weights.complete = weights.complete and all(name in weights.tensors for name in lacking)
    elif unlisted := [name for name in weights.tensors if name not in weight_map]:
        mismatch(unlisted, f"stored in a shard, but not listed in {weights.index}")
    if not absent and (strays := [name for name in group if name not in shards]):
        message = f"{are(strays)} not in the index and not checked. TensorRT-LLM ignores the index and loads all."
        weights.faults.append(_stray(strays[0], message, "warning"))


def _absent_shards(weights: Weights, absent: list[str], is_stale: bool) -> FileFault:
    if paths := [shard for shard in absent if "/" in shard or "\\" in shard]:
        message = f"{weights.index} names paths, which may lead outside its own folder: {listing(paths)}."
        return FileFault("shard-index", weights.index, message, "List bare file names.")
    hint = "If the index is left from an earlier save, delete it." if is_stale else _COPY_ALL
    return FileFault("shard-index", weights.index, f"{are(absent)} listed in {weights.index}, but missing.", hint)


def _read_unindexed(source: Source, weights: Weights, group: list[str], chosen: str | None) -> None:
    usual = weights.container.usual_name
    for name in sorted(group, key=lambda name: (name != chosen, name != usual, name)):
        tensors, may_be_stray = _open(source, weights, name) or [], name not in (chosen, usual)
        if may_be_stray and not tensors and usual in group:
            _report_as_stray(weights, name)
        names = [tensor.name for tensor in tensors]
        if may_be_stray and len(group) > 1 and names and not any(map(is_draft_name, names)):
            weights.shadowed += tensors
            message = f"{name} holds no draft tensor, only {listing(names)}. vLLM loads it too, and fails."
            weights.faults.append(_stray(name, message, "warning", names))
        elif repeated := _add(weights, tensors):
            fact = f"{name} repeats {count(len(repeated), 'tensor')} of {clip(weights.tensors[repeated[0]].file)}."
            message = f"{fact} Without an index the engines load both files, and the later one silently wins."
            weights.faults.append(_stray(name, message, "error", repeated))
    if lost := _lost_shards(group):  # without an index, the engines do not notice
        weights.add_unreadable(FileFault("shard-index", None, f"{are(lost)} missing.", _COPY_ALL, fatal=False))


def _report_as_stray(weights: Weights, name: str) -> None:
    """If the draft's own file is there, an unreadable file beside it should be moved away, not repaired."""
    fault = weights.faults[-1] if weights.faults else None
    if fault and fault.file == name and fault.kind not in ("unsafe-pickle", "limit-exceeded"):
        message = f"The engines would load {name} beside the draft, and fail: it holds no readable weights."
        weights.faults[-1] = FileFault("stray-weights", name, message, _MOVE_OUT)


def _lost_shards(group: list[str]) -> list[str]:
    """The name of a shard gives the number of shards, so a lost one shows even without an index."""
    if len(matches := [match for name in group if (match := _SHARD.fullmatch(name))]) < len(group):
        return []
    start, _, end, total = matches[0].groups()
    first = min(1, *(int(match[2]) for match in matches))
    expected = [f"{start}{number:05}{end}" for number in range(first, first + int(total))]
    return [name for name in expected if name not in group]


def _stray(file: str, message: str, severity: Severity, names: Sequence[str] = (), hint: str = _MOVE_OUT) -> FileFault:
    return FileFault("stray-weights", file, message, hint, tensors=names, severity=severity, fatal=False)
