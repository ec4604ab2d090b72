"""The interface of an engine: the model that it builds from a draft's files, and the command that launches it.

In every engine's code, `in_engine` is the draft as that engine builds it, which may differ from how it was trained.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.config import needs_remote_code, parameter_table, required_setting_edits
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Effect, EngineFailure, Issue
from eagle3_spec.engines.rope import transformers_4_edits
from eagle3_spec.facts.releases import Feature, Release, known_versions, load_release
from eagle3_spec.io.containers import Container
from eagle3_spec.report.validation import Evidence
from eagle3_spec.spec.draft import DraftSpec, Taps, shifted
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import Row

WrongShapeAction = Literal["truncates", "pads", "rejects", "loads as is"]
ConfigEdit = tuple[ConfigPath, Any, str]
"""A key of the standard config, the value that it needs (ABSENT to remove the key), and the reason for the user."""

_VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class Engine(ABC):
    """One version of an inference engine."""

    name: ClassVar[str]
    title: ClassVar[str]
    algorithms: ClassVar[tuple[str, ...]]
    """The names of the drafting algorithms whose drafts this class can check."""
    handled_keys: ClassVar[tuple[str, ...]] = ("intermediate_size_mlp",)
    """Config keys that are not in the schemas, but whose effect on this engine the class predicts."""
    aliases: ClassVar[tuple[str, ...]] = ()
    later_layers_norm_name: ClassVar[str] = "input_layernorm"
    """The engine's name for the norm before attention, in the draft's second and later layers."""
    native_container: ClassVar[Container | None] = None
    """The file format that a checkpoint must be converted to for this engine. None if it loads checkpoints."""
    sorts_taps: ClassVar[bool] = True
    """Whether the engine concatenates the aux hidden states in layer order, whatever order the config lists."""
    uses_target_backend: ClassVar[bool] = True
    """Whether the draft may get the target's attention backend even if it cannot use that backend."""
    prefers_standard_config: ClassVar[bool] = False
    """Whether `fix` converts a speculators config for this engine, even if this release can load it."""
    missing_weight_effect: ClassVar[Effect] = "degrades"
    """What happens if the checkpoint lacks a weight that the engine needs."""

    release: Release
    """The facts of this version. An unknown version uses the known release before it, or else the oldest release."""
    unknown_version: str | None = None
    """The version that the user asked for, if it is not a known release."""
    next_release: Release | None = None
    """The first known release after `unknown_version`."""

    @classmethod
    def known_versions(cls) -> list[str]:
        return known_versions(cls.name)

    @classmethod
    def can_serve(cls, container: Container | None) -> bool:
        """Return whether the engine can serve a model in this container. None means a checkpoint folder."""
        return container in (None, cls.native_container)

    @classmethod
    def load(cls, version: str) -> Release:
        return load_release(cls.name, version)

    @property
    def version(self) -> str:
        return self.unknown_version or self.release.version

    @property
    def label(self) -> str:
        return f"{self.title} {self.version}"

    @property
    def evidence(self) -> Evidence:
        return "source" if self.unknown_version else self.release.evidence

    @property
    def neighbours(self) -> list[Self]:
        """The known releases that decide this version's verdict: itself, or the releases before and after it."""
        return [type(self)(release) for release in (self.release, self.next_release) if release]

    def later_versions(self) -> list[str]:
        """Return the known versions after `release`, oldest first."""
        versions = self.known_versions()
        return versions[versions.index(self.release.version) + 1 :]

    def nearest_tested_releases(self) -> Iterator[Self]:
        """For a release whose real loader was never run, yield the nearest earlier and later release that was run."""
        if self.release.evidence == "run":
            return
        versions = self.known_versions()
        earlier = versions[: versions.index(self.release.version)]
        for side in (earlier[::-1], self.later_versions()):
            if nearest := next((release for release in map(self.load, side) if release.evidence == "run"), None):
                yield type(self)(nearest)

    @property
    def ids_path(self) -> ConfigPath | None:
        """The config key from which the engine reads the aux layer ids. None if it reads no such key."""
        return None

    def can_check(self, algorithm: Algorithm) -> bool:
        """Return whether eagle3-spec knows how this release handles the algorithm's drafts."""
        return algorithm.name in self.algorithms

    def method(self, draft: Checkpoint) -> str:
        """Return the name of the algorithm that the engine must run this draft with."""
        return draft.algorithm.name

    def has(self, feature: Feature) -> bool:
        return feature in self.release.features

    def layer_kind(self, architecture: str) -> str | None:
        """Return the kind of layer (llama, qwen3 or mla) built for a class name, or None for an unknown class."""
        return self.release.draft_classes.get(architecture)

    @abstractmethod
    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        """Return the model that the engine builds from the config. Raise `EngineFailure` if the engine crashes."""

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        """Return the engine's parameters by name. `required` means that the checkpoint must supply it."""
        stored = {in_engine.names.split(tensor.name).canonical for tensor in draft.tensors_to_load}
        fused = {name for name in stored if "qkv_proj" in name or "gate_up_proj" in name}
        norms = {
            f"layers.{index}.{self.later_layers_norm_name}.weight" for index in range(1, in_engine.num_hidden_layers)
        }
        return parameter_table(self.release, draft, in_engine, fused | norms)

    def reads_file(self, file: str, draft: Checkpoint) -> bool:
        """Return whether the engine loads this weights file. SGLang and vLLM load every file of one format."""
        return True

    @abstractmethod
    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        """Return the parameter that the tensor named `stored` is loaded into, or None if the engine skips it.

        Raise `EngineFailure` if the engine crashes on the tensor.
        """

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> WrongShapeAction:
        """Return what the engine does with a tensor whose shape differs from its parameter's."""
        return "truncates" if row.excess(tensor.shape) > 0 else "rejects"

    @abstractmethod
    def target_tensor_for(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        """Return the target's tensor that the engine uses for `name`, which is the embedding table or lm_head.

        Return None if the engine uses the draft's own tensor.
        """

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        """Return the taps that the engine requests from the target, or None if that depends on a missing target."""
        if (target := draft.target) is None:
            return None
        return shifted(draft.algorithm.default_taps(target), self.release.capture(target.architecture).default_shift)

    def launched_taps(self, draft: Checkpoint) -> Taps | None:
        """Return the taps that the engine requests when it runs with the flags that `launch` prints."""
        return self.taps(draft, self.needed_flags(draft, Flags()))

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterable[Issue]:
        """Return this engine's problems with the draft that the methods above do not reveal."""
        return ()

    def describe_difference(self, name: str, trained: DraftSpec, in_engine: DraftSpec) -> str | None:
        """Describe how the engine gets one setting wrong, or return None if the general description is enough."""
        return None

    def remarks(self, draft: Checkpoint, flags: Flags) -> Iterable[str]:
        """Return the limits of this engine's verdict, as sentences without a full stop."""
        return ()

    def effect_of(self, finding: Issue, draft: Checkpoint) -> Issue:
        """Return a rule's finding with the effect that it has in this engine.

        The rules assume that transformers parses the config, so an engine with its own parser overrides this method.
        """
        return finding

    def gpu_issues(self, draft: Checkpoint, flags: Flags) -> Iterable[Issue]:
        """Return the problems that occur only on some kinds of GPU."""
        return ()

    def window_fix(self, draft: Checkpoint) -> str | None:
        """Return advice on the flag that sets the draft's sliding window, or None if no flag helps."""
        return None

    def forced_dtype(self, target: TargetSpec | None) -> str | None:
        """Return the dtype that the engine forces on this target and its draft, whatever the configs and flags say."""
        return None

    def context_cap(self, draft: Checkpoint) -> int | None:
        """Return the length to which the engine automatically lowers the server's context for this draft, if any."""
        return None

    def splits(self, spec: DraftSpec, tp: int) -> dict[str, bool]:
        """Return, for each config size that the engine splits over `tp` GPUs, whether it splits evenly."""
        splits = {name: getattr(spec, name) % tp == 0 for name in ("num_attention_heads", "intermediate_size")}
        kv_heads = spec.num_key_value_heads
        # With fewer KV heads than GPUs, the engine replicates them.
        splits["num_key_value_heads"] = spec.mla or kv_heads % tp == 0 or tp % kv_heads == 0
        for name in ("vocab_size", "draft_vocab_size"):
            splits[name] = math.ceil(getattr(spec, name) / _VOCABULARY_PADDING) * _VOCABULARY_PADDING % tp == 0
        return splits

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        """Yield the edits that `fix` must make so that the engine serves the draft as trained, with these taps.

        Raise `EngineFailure` if no config can achieve that.
        """
        spec = draft.from_weights
        classes = self.release.draft_classes
        uses_class_name = classes and not spec.trainer_format.is_speculators
        if uses_class_name and self.layer_kind(spec.architecture) != spec.layer_kind:
            names = [name for name, layer_kind in classes.items() if layer_kind == spec.layer_kind]
            if not names:
                raise EngineFailure(f"has no draft class for {spec.layer_kind} layers")
            best = spec.portable_class if spec.portable_class in names else names[0]
            yield ("architectures",), [best], f"{self.title} needs the new class to load this draft"
        if self.release.transformers == 4:
            yield from transformers_4_edits(draft)
        for path, value in required_setting_edits(self.release, draft):
            yield path, value, f"{self.title} reads the setting from this key"

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        """Return the flags that `launch` prints. Only `tp` and `draft_tokens` are kept from `asked`."""
        remote_code = needs_remote_code(self.release, draft)
        draft_tokens = asked.draft_tokens or draft.default_draft_tokens
        return Flags(self.method(draft), asked.tp, draft_tokens=draft_tokens, remote_code=remote_code)

    @abstractmethod
    def command(self, serving: Serving, flags: Flags) -> str:
        """Return the shell command that serves the draft."""

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterable[str]:
        """Return what the user should know before running the command that `launch` prints."""
        return ()
