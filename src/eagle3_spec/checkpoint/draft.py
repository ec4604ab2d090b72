"""A lazy view of one draft and its target."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from eagle3_spec.algorithms import DEFAULT_ALGORITHM, describe_other_model, find_algorithm
from eagle3_spec.algorithms.base import Algorithm, TrainedValue
from eagle3_spec.caching import cached_property
from eagle3_spec.checkpoint.card import Card, read_card
from eagle3_spec.checkpoint.sidefiles import side_map, side_quantisation
from eagle3_spec.checkpoint.target import Similarity, Target
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.arrays import can_unpack, is_within_file, read_maps, read_vector
from eagle3_spec.io.containers import Container
from eagle3_spec.io.containers.specforge import STATE_FILE
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import JsonDocument, parse_json
from eagle3_spec.io.locate import Location, read_config_file
from eagle3_spec.io.runs import nested_checkpoints
from eagle3_spec.io.weights import (
    Weights,
    is_training_state,
    nested_checkpoints_note,
    not_checked_note,
    read_weights,
    unsafe_pickles,
)
from eagle3_spec.report.validation import Contract, Parameters
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import replaced
from eagle3_spec.spec.settings import DRAFT_TOKENS
from eagle3_spec.spec.target import context_length
from eagle3_spec.spec.tensors.match import Layout, match_tensors
from eagle3_spec.spec.tensors.packed import as_matrices
from eagle3_spec.spec.tensors.sizes import count_parameters
from eagle3_spec.spec.tensors.stored import INTEGERS, StoredTensor
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD, MAPS, usual_tensors
from eagle3_spec.spec.tensors.unsupported import unknown_weights, unmerged_adapter, unsupported_storage
from eagle3_spec.spec.training_record import TrainingRecord
from eagle3_spec.spec.vocab import VocabMaps
from eagle3_spec.wording import clip, listing


class Blocked(Exception):
    """The reason why a rule cannot run: the files lack something that it needs. Such a run never passes."""


class Checkpoint:
    """A draft's config and tensors, which are read on first use.

    A property raises `Blocked` if the files lack what it needs. To avoid that, check `has_config` or `has_layout`.
    """

    def __init__(self, location: Location, with_weights: bool, target: Target | None) -> None:
        self.location = location
        self.source = location.source
        self._config_is_in_weights = location.config_container is not None
        # If the config is in the weights file, reading its header gives the list of tensors too.
        self.with_weights = (with_weights or self._config_is_in_weights) and not location.is_config_only
        self.target_files = target  # the target's files, whereas `target` only describes its config
        self.target = target.spec if target else None
        self._stops_at_config = not with_weights
        self.similarity = cache(self._similarity)

    @cached_property
    def _config(self) -> JsonDocument | FileFault | None:
        """The config, or the reason why it cannot be read. None if there is no config file to blame.

        That is the case if the config is in an unreadable weights file, or if a training state comes without a config.
        """
        if self._config_is_in_weights:
            data = self._weights.config
            return None if data is None else JsonDocument(self.location.config_name, "{}", data, [])
        if self.location.is_training_state:
            if not self.location.config_name:
                return None
        elif not self.location.is_config_only and self.location.config_name not in self.source.names:
            return _missing_config(self.location)
        try:
            return read_config_file(self.location)
        except FileFault as fault:
            return fault

    @property
    def document(self) -> JsonDocument | None:
        return self._config if isinstance(self._config, JsonDocument) else None

    @cached_property
    def _weights(self) -> Weights:
        return read_weights(self.source, self.location.chosen)

    @property
    def weights(self) -> Weights | None:
        return self._weights if self.with_weights else None

    @property
    def training_record(self) -> TrainingRecord | None:
        """What a training state records about its run. None for an export, or if the state cannot be read."""
        return self._weights.training if self.location.is_training_state else None

    @cached_property
    def stored_config(self) -> bytes:
        """The content of the config file, before any edit in memory."""
        name = self.location.config_name
        return self.location.original_config or self.source.read(name, 0, self.source.size(name))

    @cached_property
    def has_trained_config(self) -> bool:
        """Whether a training state confirms that its run was started with this config."""
        if not (self.training_record and self.document):
            return False
        stored = self.stored_config
        return self.training_record.matches_config(stored, parse_json(self.location.config_name, stored).data)

    @cached_property
    def trained_values(self) -> list[TrainedValue]:
        """For a training state, the values that replace the config's in `parsed`, and so in the export."""
        is_applied = self.location.original_config is not None  # `fix` applies them before it edits the config
        if is_applied or not (self.training_record and self.document):
            return []
        return self.algorithm.trained_values(self.document.data, self.training_record, self.has_trained_config)

    @property
    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The tensors exactly as the files list them. Empty if the weights are not read."""
        return self.weights.tensors if self.weights else {}

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors by stored name, with each packed tensor described as the matrix that it unpacks to."""
        stored = self.stored_tensors
        return as_matrices(stored, self.quantisation, self.stored_weight_shape) if self.document else stored

    def stored_weight_shape(self, tensor: StoredTensor) -> tuple[int, ...] | None:
        """Return the shape that a packed matrix's weight_shape tensor holds, or None if it cannot be read."""
        is_readable = tensor.shape == (2,) and tensor.dtype in INTEGERS and not tensor.strides
        return read_vector(self.source, tensor) if is_readable and is_within_file(self.source, tensor) else None

    @cached_property
    def faults(self) -> list[FileFault]:
        if self._config is None:
            # At depth config, only config problems are reported, so a damaged header must count as one.
            damage = ("file-corrupt", "file-truncated", "weights-missing") if self._stops_at_config else ()
            faults = self._weights.faults
            return [replace(fault, kind="config-syntax") if fault.kind in damage else fault for fault in faults]
        faults = list(self._config.faults) if isinstance(self._config, JsonDocument) else [self._config]
        weights = None if self.other_model_kind or self.unsupported_variant else self.weights
        if weights:
            faults += weights.faults
        if self.location.other_models:
            faults.append(not_checked_note(self.location.other_models))
        if self.location.is_one_file:
            return faults
        read_files = weights.files if weights else []
        if read_files and self.location.folder and (nested := nested_checkpoints(self.location.folder)):
            faults.append(nested_checkpoints_note(nested))
        return faults + unsafe_pickles(self.source, self.location.chosen, read_files)

    @cached_property
    def card(self) -> Card | None:
        return read_card(self.location)

    @cached_property
    def other_model_kind(self) -> str | None:
        """A description of what the files seem to be, if they are not a draft of any known algorithm."""
        return describe_other_model(self.document.data, self.tensors) if self.document else None

    @cached_property
    def algorithm(self) -> Algorithm:
        algorithm = find_algorithm(self.document.data, self.tensors) if self.document else None
        return algorithm or DEFAULT_ALGORITHM

    @cached_property
    def unsupported_variant(self) -> str | None:
        """A description of the draft, if it is a variant of a known algorithm whose config cannot be checked either."""
        files = () if self.location.is_config_only else self.source.names
        return self.algorithm.unsupported_variant(self.document.data, self.tensors, files) if self.document else None

    @property
    def has_config(self) -> bool:
        return self.document is not None and not (self.other_model_kind or self.unsupported_variant)

    @cached_property
    def unsupported_structure(self) -> str | None:
        return self.algorithm.unsupported_structure(self.document.data, self.tensors) if self.document else None

    @cached_property
    def unsupported(self) -> str | None:
        """The reason why this draft's tensors cannot be checked, although they may be valid."""
        if self._config is None and self.location.is_training_state and self._weights.complete:
            return _ask_for_config(self.location, self.training_record)
        if self.unsupported_variant:
            return f"This is {self.unsupported_variant}. eagle3-spec does not support it, and has not checked it."
        if not self.has_config:
            return self._weights.unsupported if self._config is None else None
        if self.tensors:
            files = [] if self.location.chosen else self.source.names
            names = [*self.tensors, *(tensor.name for tensor in self._weights.shadowed)]
            if adapter := unmerged_adapter(files, names):
                return adapter
        variant = self.unsupported_structure or unsupported_storage(self.quantisation, self.tensors)
        if not variant and self.tensors:
            variant = unknown_weights(self._unchecked_layout)
        if variant:
            kind = f"{self.algorithm.article} {self.algorithm.title} variant"
            return f"This is {kind} with {variant}. eagle3-spec cannot check its tensors."
        return self.weights.unsupported if self.weights else None

    @property
    def has_layout(self) -> bool:
        if self.weights is None or not self.has_config or self.unsupported:
            return False
        return bool(self.tensors) or self.weights.complete

    def blocked(self) -> Blocked:
        """Return the exception that explains why the config or the tensor layout is not available."""
        if self._config is None and self.location.is_training_state:
            return Blocked("no config was given for the training state")
        if self.unsupported:
            return Blocked("this variant is unsupported")
        if not self.has_config:
            return Blocked("this is not a supported draft" if self.other_model_kind else "the config could not be read")
        if self.location.is_config_only:
            return Blocked("only a config file was given, without weights")
        return Blocked("the weights could not be read")

    @cached_property
    def parsed(self) -> ParsedConfig:
        if self.document is None or not self.has_config:
            raise self.blocked()
        config = self.document.data
        for trained in self.trained_values:
            config = replaced(config, trained.path, trained.value)
        return self.algorithm.read_config(config)

    @cached_property
    def quantisation(self) -> dict[str, Any]:
        """The config's quantization_config. If that names no quant_algo, hf_quant_config.json fills in the gaps."""
        in_config = self.document.data.get("quantization_config") if self.document else None
        in_config = in_config if isinstance(in_config, dict) else {}
        if self.location.is_one_file or in_config.get("quant_algo"):
            return dict(in_config)
        return side_quantisation(self.location, "modelopt") | in_config

    @cached_property
    def side_map(self) -> tuple[str, list[int]] | None:
        """The vocabulary map that the trainer saved in a separate file, as (file name, token of each lm_head row)."""
        return side_map(self.source, self.from_weights.draft_vocab_size, self.from_weights.vocab_size)

    @cached_property
    def from_config(self) -> DraftSpec:
        """The draft that the config describes, interpreted in the same way as its trainer does."""
        spec = replace(self.algorithm.build_spec(self.parsed, self.target), quantised=bool(self.quantisation))
        if spec.trainer_format.ignores_layer_count and not any("layers.1." in name for name in self.tensors):
            return spec.with_value("num_hidden_layers", 1)
        return spec

    @cached_property
    def layout(self) -> Layout:
        """The stored tensors, matched with the tensors that the algorithm expects."""
        if self.weights is None or not self.has_layout:
            raise self.blocked()
        return self._unchecked_layout

    @cached_property
    def _unchecked_layout(self) -> Layout:
        """The layout without the test of `has_layout`, which depends on it through `unsupported`."""
        return match_tensors(self.from_config, self.tensors, self.parsed.invalid_keys, self._weights.complete)

    @property
    def complete_layout(self) -> Layout | None:
        """The layout if every weights file was readable, in which case a tensor that it lacks is really missing."""
        return self.layout if self.has_layout and self.weights and self.weights.complete else None

    @property
    def from_weights(self) -> DraftSpec:
        """The draft that the stored tensors describe. Without tensors, this is the same as `from_config`."""
        return self.layout.spec if self.has_layout else self.from_config

    @cached_property
    def tensors_to_load(self) -> list[StoredTensor]:
        """The tensors that an engine loads, in loading order. Without weights, those that the config implies."""
        if self.weights and self.has_layout:
            return sorted([*self.tensors.values(), *self.weights.shadowed], key=lambda tensor: tensor.file)
        spec = self.from_config
        # With the full vocabulary, tie_word_embeddings or a null draft_vocab_size means that no lm_head is stored.
        is_size_null = self.parsed.data.get("draft_vocab_size", 0) is None
        has_no_lm_head = not spec.has_reduced_vocab and (spec.tie_word_embeddings or is_size_null)
        return [tensor for tensor in usual_tensors(spec) if not (has_no_lm_head and tensor.name == HEAD)]

    @cached_property
    def layout_or_assumed(self) -> Layout:
        """The layout of the stored tensors or, without weights, of the tensors that the config implies."""
        if self.has_layout:
            return self.layout
        assumed = {tensor.name: tensor for tensor in self.tensors_to_load}
        return match_tensors(self.from_config, assumed, frozenset(), True)

    @cached_property
    def contract(self) -> Contract | None:
        """The lowest contract (schema version) that the draft meets. None if the config is invalid."""
        if not self.has_config or self.parsed.violations:
            return None
        return self.algorithm.contract(self)

    @property
    def unsupported_settings(self) -> list[str]:
        """The settings that change the attention in only one engine, and that no contract describes."""
        keys = ("rope_interleave" if self.from_config.mla else "rope_is_neox_style", "is_causal")
        unknown_keys = (key for key in keys if key not in type(self.parsed.flat).model_fields)
        return [f"{key} set to false" for key in unknown_keys if self.parsed.data.get(key) is False]

    @cached_property
    def parameters(self) -> Parameters | None:
        """The parameter counts. None if the sizes in the config cannot be read."""
        if not self.has_config or self.unsupported:
            return None
        if self.parsed.invalid_keys & {*self.from_config.size_fields(), "num_hidden_layers"}:
            return None
        spec = self.from_config
        if self.complete_layout:  # the stored tensors show which optional parts the draft really has
            for flag in spec.optional_flags:
                spec = spec.with_value(flag, getattr(self.from_weights, flag))
        return count_parameters(spec, self.complete_layout)

    @property
    def context_length(self) -> int:
        """The context length that SGLang derives from the draft's config."""
        return context_length(self.parsed.flat.model_dump(exclude_unset=True) | self.parsed.data)

    @property
    def default_draft_tokens(self) -> int:
        return self.from_config.default_draft_tokens if self.has_config else DRAFT_TOKENS

    @property
    def target_container(self) -> Container | None:
        """The container of a target whose config is in its weights file."""
        return self.target_files.location.config_container if self.target_files else None

    @property
    def rope_theta_is_unknown(self) -> bool:
        """Whether the config sets no rope_theta, and the trainer may have used either the default or the target's."""
        spec = self.from_config
        differs = self.target is not None and self.target.rope_theta not in (None, spec.rope.theta)
        return differs and "rope_theta" in spec.defaulted and not spec.trainer_format.ignores_rope_theta

    def is_intact(self, tensor: StoredTensor) -> bool:
        """Return False if the tensor is cut off, or if its file is so damaged that its bytes may have shifted."""
        return tensor.file not in self._damaged_files and is_within_file(self.source, tensor)

    @cached_property
    def _damaged_files(self) -> set[str | None]:
        errors = (fault for fault in self.faults if fault.severity == "error" and fault.fatal)
        return {fault.file for fault in errors if fault.kind == "file-corrupt"}

    @cached_property
    def maps(self) -> VocabMaps:
        """The vocabulary maps d2t and t2d."""
        if not all(self.is_intact(self.layout.tensors[name]) for name in MAPS if name in self.layout.tensors):
            raise Blocked("a file is damaged")
        return read_maps(self.source, self.layout)

    @cached_property
    def proposed_tokens(self) -> list[int]:
        """The target token of each draft token. Empty if there is no usable d2t, which the map rules report."""
        with suppress(Blocked, CannotCheckError):
            return self.maps.targets
        return []

    @property
    def vocabulary(self) -> list[int]:
        """The target token of each draft token. Without d2t, draft token i is target token i."""
        return self.proposed_tokens or list(range(self.from_weights.draft_vocab_size))

    def _similarity(self, name: str) -> Similarity | None:
        """Compare the draft's embedding table or lm_head with the target's. Return None if that is not possible."""
        if not (self.has_layout and self.layout.fits(name)):
            return None
        tensor = self.layout.tensors[name]
        if not (self.target_files and self.is_intact(tensor)):
            return None
        return self.target_files.compare(name, self.source, tensor)

    @property
    def has_copied_embedding(self) -> bool:
        """Whether the draft stores a copy of the target's embedding table, judging by a sample of its rows."""
        if not (self.target and self.has_layout and EMBEDDING in self.layout.tensors):
            return False
        is_needed = self.layout.table[EMBEDDING].required or HEAD not in self.layout.tensors
        if is_needed or self.parsed.data.get("embed_requires_grad") is True:  # training may have changed only some rows
            return False
        similarity = self.similarity(EMBEDDING)
        return similarity is not None and similarity.same

    def same_vector(self, first: StoredTensor, second: StoredTensor) -> bool:
        """Return whether two norm weights hold the same values."""
        if (first.shape, first.dtype) != (second.shape, second.dtype) or len(first.shape) != 1:
            return False
        is_readable = can_unpack(first) and self.has_layout
        return is_readable and read_vector(self.source, first) == read_vector(self.source, second)


def _missing_config(location: Location) -> FileFault:
    name = location.config_name
    similar_files = [file for file in location.source.names if "config" in file.lower()]
    if folder := location.folder:  # it may be a training run's folder, or a repository in the Hub's cache
        nested = (path for level in ("*", "snapshots/*") for path in sorted(folder.glob(f"{level}/{name}")))
        similar_files += [str(path.relative_to(folder)) for path in nested]
    listed = f" The folder has {listing(similar_files)}." if similar_files else ""
    hint = f"Give the folder that holds {name} and the weights, or add the draft's {name} to this one."
    training_files = list(filter(is_training_state, location.source.names))
    if STATE_FILE in training_files and location.hub:
        hint = "Publish an export, which `eagle3-spec fix` writes. To check the training state, add --draft-config."
    elif STATE_FILE not in training_files and any(name.startswith("training_state_rank") for name in training_files):
        listed = f" There is no {STATE_FILE} either, so SpecForge did not finish saving this checkpoint."
        hint = "Use another checkpoint of the run."
    elif location.folder and not any(location.folder.iterdir()):
        listed = " The folder is empty."
        hint = "Give a folder that holds a draft. If a trainer created this one, it did not finish saving."
    return FileFault("config-missing", name, f"There is no {name}.{listed}", hint)


def _ask_for_config(location: Location, record: TrainingRecord | None) -> str:
    used = f" The run used {clip(record.config.path, 300)}." if record and record.config else ""
    return (
        f"{location.label} is a SpecForge training state, which does not contain the draft's config.{used} Give that "
        "config with --draft-config, or copy it into the run's folder as config.json."
    )
