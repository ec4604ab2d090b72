"""Pick a folder's weight files as the engines do, and gather their tensors."""

import re
from dataclasses import dataclass, field

from eagle3_spec.io.checksums import Checksum
from eagle3_spec.io.faults import EXPORT_HINT, FileFault, UnsupportedFile, over_limit
from eagle3_spec.io.jsondoc import read_json
from eagle3_spec.io.safetensors import Container, read_safetensors
from eagle3_spec.io.source import Source
from eagle3_spec.report import Severity
from eagle3_spec.spec.names import is_draft_name
from eagle3_spec.spec.tensors import MAX_TENSORS, StoredTensor
from eagle3_spec.wording import are, clip, count, listing

SUFFIXES = (".safetensors", ".bin", ".pt")
MAX_INDEX_BYTES = 64_000_000
INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}
_USUAL = ("model.safetensors", "pytorch_model.bin")
_SKIPPED_BY_ENGINES = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
_TRAINING_STATE = re.compile(r"training_state.*\.pt|.*(optim|scheduler|model)_state.*\.pt|.*\.(distcp|ckpt)")
_SHARD = re.compile(r"(.*-)([0-9]{5})(-of-([0-9]{5})\..*)")
_REBUILD = "Save the checkpoint again, so that the index and the shards agree."


@dataclass
class Weights:
    files: list[str] = field(default_factory=list)
    """The files that the engines load."""
    index: str | None = None
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    shadowed: list[StoredTensor] = field(default_factory=list)
    """Tensors that an engine also loads, from files that are no part of the draft."""
    faults: list[FileFault] = field(default_factory=list)
    complete: bool = True
    """False where a file could not be listed, so that a tensor's absence proves nothing."""
    unsupported: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)

    def give_up(self, fault: FileFault) -> None:
        self.faults.append(fault)
        self.complete = False


def is_weight_file(name: str) -> bool:
    # The engines' patterns skip hidden files, such as the ._ companions that macOS writes.
    return name.endswith(SUFFIXES) and name not in _SKIPPED_BY_ENGINES and not name.startswith(".")


def read_container(source: Source, name: str) -> Container:
    if name.endswith(".safetensors"):
        return read_safetensors(source, name)
    from eagle3_spec.io.torchzip import read_torch_file  # zipfile is slow to import

    return read_torch_file(source, name)


def read_weights(source: Source, chosen: str | None = None) -> Weights:
    """`chosen` is a weights file that the user named, which then counts as the draft."""
    weights = Weights()
    suffix, group = _group(source, chosen)
    try:
        weight_map = _weight_map(source, weights, INDEXES.get(suffix))
        if weight_map is not None and (chosen is None or chosen in weight_map.values()):
            _read_indexed(source, weights, weight_map, group)
        elif group:
            _read_loose(source, weights, group, chosen)
        else:
            weights.give_up(_no_weights(source))
    except FileFault as fault:
        weights.give_up(fault)
    if group and (others := [name for name in _candidates(source) if not name.endswith(suffix)]):
        weights.faults.append(_other_kind(others, suffix))
    if source.partial and not weights.complete:
        _excuse_absences(weights)
    return weights


def _excuse_absences(weights: Weights) -> None:
    absences = [fault for fault in weights.faults if fault.kind in ("weights-missing", "shard-index")]
    if absences:
        weights.faults = [fault for fault in weights.faults if fault not in absences]
        weights.unsupported = "The Hub's cache lacks some of the weights, and offline mode (HF_HUB_OFFLINE) is on."


def unsafe_pickles(source: Source, chosen: str | None, done: list[str]) -> list[FileFault]:
    """Refuse the pickles that some loader would open, whether or not they count as the draft."""
    faults = []
    for name in dict.fromkeys([*_group(source, chosen)[1], "pytorch_model.bin"]):
        if name in source.names and name not in done and not name.endswith(".safetensors"):
            try:
                read_container(source, name)
            except FileFault as fault:
                faults += [fault] if fault.kind == "unsafe-pickle" else []
            except UnsupportedFile:
                continue
    return faults


def _candidates(source: Source) -> list[str]:
    return [name for name in source.names if is_weight_file(name) and not _TRAINING_STATE.fullmatch(name)]


def _group(source: Source, chosen: str | None) -> tuple[str, list[str]]:
    """Engines take the first kind of file that the folder has, and every file of that kind."""
    for suffix in SUFFIXES:
        group = [name for name in dict.fromkeys([*_candidates(source), chosen or ""]) if name.endswith(suffix)]
        if (group or INDEXES.get(suffix) in source.names) and (chosen is None or chosen in group):
            return suffix, group
    return "", []


def _no_weights(source: Source) -> FileFault:
    if raw := [name for name in source.names if _TRAINING_STATE.fullmatch(name)]:
        message = f"This is a raw training checkpoint ({listing(raw)}), with no exported weights."
        return FileFault("weights-missing", raw[0], message, EXPORT_HINT)
    message = "There are no weights: no .safetensors, .bin or .pt file lies beside the config."
    if others := [name for name in source.names if name.endswith((".pth", ".gguf"))]:
        message += f" SGLang and vLLM do not pick up {listing(others)}."
    return FileFault("weights-missing", None, message, "Add model.safetensors, or pass --depth config.")


def _other_kind(others: list[str], suffix: str) -> FileFault:
    message = (
        f"{are(others)} beside the {suffix} weights, and was not checked. "
        "The engines prefer safetensors, but the original EAGLE code prefers pytorch_model.bin."
    )
    return FileFault("stray-weights", others[0], message, "Publish one set of weights.", severity="warning")


def _weight_map(source: Source, weights: Weights, index: str | None) -> dict[str, str] | None:
    if index is None or index not in source.names:
        return None
    weights.index = index
    document = read_json(source, index, MAX_INDEX_BYTES, most_values=2 * MAX_TENSORS)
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
        container = read_container(source, name)
    except FileFault as fault:
        weights.give_up(fault)
        return None
    except UnsupportedFile as error:
        weights.unsupported, weights.complete = str(error), False
        return None
    weights.faults += container.faults
    weights.checksums += container.checksums
    weights.metadata = weights.metadata or container.metadata
    if len(weights.tensors) + len(weights.shadowed) + len(container.tensors) > MAX_TENSORS:
        raise over_limit(name, "brings too many tensors", f"{MAX_TENSORS:,}")
    return container.tensors


def _add(weights: Weights, tensors: list[StoredTensor]) -> list[str]:
    """Add the tensors, and name those that an earlier file has too."""
    again = [tensor for tensor in tensors if weights.tensors.setdefault(tensor.name, tensor) is not tensor]
    weights.shadowed += again
    return [tensor.name for tensor in again]


def _read_indexed(source: Source, weights: Weights, weight_map: dict[str, str], group: list[str]) -> None:
    def complain(message: str, names: list[str], hint: str = _REBUILD) -> None:
        weights.faults.append(FileFault("shard-index", weights.index, message, hint, tensors=tuple(names)))

    shards, present = sorted(set(weight_map.values())), set(source.names)
    absent = [shard for shard in shards if shard not in present]
    if outside := [shard for shard in absent if "/" in shard or "\\" in shard]:
        complain(
            f"{weights.index} names paths, which may lead outside its own folder: {listing(outside)}.",
            [],
            "List bare file names.",
        )
    if lost := sorted(set(absent) - set(outside)):
        stale = lost == shards and set(group) & set(_USUAL)
        hint = "If the index is left from an earlier save, delete it." if stale else "Download or copy every shard."
        complain(f"{are(lost)} listed in {weights.index}, but missing.", [], hint)
    weights.complete = not absent
    held: dict[str, set[str]] = {}
    for shard in sorted(set(shards) & present):
        if (tensors := _open(source, weights, shard)) is not None:
            held[shard] = {tensor.name for tensor in tensors}
            if again := _add(weights, tensors):
                complain(f"{are(again)} duplicated: stored in {shard} and in another shard.", again)
    if lacking := [name for name, shard in weight_map.items() if shard in held and name not in held[shard]]:
        complain(f"{are(lacking)} missing from the shard that {weights.index} names for it.", lacking)
        weights.complete = weights.complete and all(name in weights.tensors for name in lacking)
    elif unlisted := [name for name in weights.tensors if name not in weight_map]:
        complain(f"{are(unlisted)} stored in a shard, but not listed in {weights.index}.", unlisted)
    if not absent and (strays := [name for name in group if name not in shards]):
        message = f"{are(strays)} not in the index and not checked. TensorRT-LLM ignores the index and loads all."
        weights.faults.append(_stray(strays[0], message, [], "warning"))


def _read_loose(source: Source, weights: Weights, group: list[str], chosen: str | None) -> None:
    for name in sorted(group, key=lambda name: (name != chosen, name not in _USUAL, name)):
        tensors = _open(source, weights, name) or []
        if not tensors and name != chosen and name not in _USUAL and set(group) & set(_USUAL):
            _blame_stray(weights, name)
        names = [tensor.name for tensor in tensors]
        if len(group) > 1 and name != chosen and name not in _USUAL and names and not any(map(is_draft_name, names)):
            weights.shadowed += tensors
            message = f"{name} holds no draft tensor, only {listing(names)}. vLLM loads it too, and fails."
            weights.faults.append(_stray(name, message, names, "warning"))
        elif again := _add(weights, tensors):
            message = (
                f"{name} repeats {count(len(again), 'tensor')} of {clip(weights.tensors[again[0]].file)}. "
                "Without an index the engines load both files, and the later one silently wins."
            )
            weights.faults.append(_stray(name, message, again, "error"))
    if lost := _lost_shards(group):
        weights.give_up(FileFault("shard-index", None, f"{are(lost)} missing.", "Download or copy every shard."))


def _blame_stray(weights: Weights, name: str) -> None:
    """Beside whole weights, a file that holds none needs moving, not mending."""
    fault = weights.faults[-1] if weights.faults else None
    if fault and fault.file == name and fault.kind not in ("unsafe-pickle", "limit-exceeded"):
        message = f"The engines would load {name} beside the draft, and fail: it holds no readable weights."
        weights.faults[-1] = _stray(name, message, [], "error")


def _lost_shards(group: list[str]) -> list[str]:
    """Shards say how many they are, even without an index."""
    if len(matches := [match for name in group if (match := _SHARD.fullmatch(name))]) < len(group):
        return []
    start, _, end, total = matches[0].groups()
    first = min(1, *(int(match[2]) for match in matches))
    expected = [f"{start}{number:05}{end}" for number in range(first, first + int(total))]
    return [name for name in expected if name not in group]


def _stray(file: str, message: str, names: list[str], severity: Severity) -> FileFault:
    hint = "Move the file that does not belong out of the folder."
    return FileFault("stray-weights", file, message, hint, tensors=tuple(names), severity=severity)
