"""The interface of an engine: the model that it builds from a draft's files, and the command that launches it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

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

Fit = Literal["cut", "padded", "refused", "unchecked"]
ConfigEdit = tuple[ConfigPath, Any, str]
"""A place in the flat config, the value that it needs (ABSENT to remove it), and the reason."""

_VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class Engine(ABC):
    """One version of an engine."""

    name: ClassVar[str]
    title: ClassVar[str]
    algorithm: ClassVar[str]
    """The name of the drafting algorithm whose drafts this class can read."""
    handled_keys: ClassVar[tuple[str, ...]] = ("intermediate_size_mlp",)
    """The config keys that the reader accounts for, although no config model has them."""
    aliases: ClassVar[tuple[str, ...]] = ()
    later_norm: ClassVar[str] = "input_layernorm"
    """The name under which it reads the norm before attention, in the layers after the first."""
    native_container: ClassVar[Container | None] = None
    """The file format that a checkpoint must be converted to for this engine. None if it loads checkpoints."""
    sorts_taps: ClassVar[bool] = True
    """It joins the states as the layers run, whatever the order of the ids."""
    missing_weight: ClassVar[Effect] = "degrades"
    """What happens if a weight that it needs is not stored."""

    release: Release
    """The known release that stands for it: itself, the one before it, or for an older version the oldest."""
    other_version: str | None = None
    """Its version, if that is not a known release."""
    next_release: Release | None = None
    """The known release after such a version."""

    @classmethod
    def known_versions(cls) -> list[str]:
        return known_versions(cls.name)

    @classmethod
    def loads(cls, container: Container | None) -> bool:
        """Return whether the engine can serve a model in this container. None stands for a checkpoint folder."""
        return container in (None, cls.native_container)

    @classmethod
    def load(cls, version: str) -> Release:
        return load_release(cls.name, version)

    @property
    def version(self) -> str:
        return self.other_version or self.release.version

    @property
    def label(self) -> str:
        return f"{self.title} {self.version}"

    @property
    def evidence(self) -> Evidence:
        return "source" if self.other_version else self.release.evidence

    @property
    def neighbours(self) -> list[Self]:
        """The known releases that decide its verdict."""
        return [type(self)(release) for release in (self.release, self.next_release) if release]

    def nearest_run_releases(self) -> list[Self]:
        """The nearest release on each side whose loader was run. Empty if its own loader was."""
        if self.release.evidence == "run":
            return []
        versions = self.known_versions()
        index = versions.index(self.release.version)
        sides = (reversed(versions[:index]), versions[index + 1 :])
        nearest = (next((item for item in map(self.load, side) if item.evidence == "run"), None) for side in sides)
        return [type(self)(release) for release in nearest if release]

    @property
    def ids_path(self) -> ConfigPath | None:
        """Where in the config it reads the aux layer ids, if it does."""
        return None

    def has(self, feature: Feature) -> bool:
        return feature in self.release.features

    def layer_kind(self, architecture: str) -> str | None:
        """The kind of layer that it builds for a class name. None if it has no such draft class."""
        return self.release.draft_classes.get(architecture)

    @abstractmethod
    def build(self, draft: Checkpoint, flags: Flags) -> DraftSpec:
        """The model that it builds from the config. Raises `EngineFailure` where the engine raises."""

    def parameters(self, draft: Checkpoint, in_engine: DraftSpec) -> dict[str, Row]:
        """What that model can load. A row is required if it has no usable value until it is loaded."""
        stored = {in_engine.names.split(tensor.name).canonical for tensor in draft.tensors_to_load}
        fused = {name for name in stored if "qkv_proj" in name or "gate_up_proj" in name}
        norms = {f"layers.{index}.{self.later_norm}.weight" for index in range(1, in_engine.num_hidden_layers)}
        return parameter_table(self.release, draft, in_engine, fused | norms)

    def opens(self, file: str, draft: Checkpoint) -> bool:
        """Whether it loads this weights file. SGLang and vLLM load every file of a kind."""
        return True

    @abstractmethod
    def parameter_for(self, stored: str, in_engine: DraftSpec, parameters: dict[str, Row]) -> str | None:
        """The parameter that a stored tensor is loaded into, or None if it is skipped. It may raise `EngineFailure`."""

    def on_wrong_shape(self, row: Row, tensor: StoredTensor) -> Fit:
        """What the loader does with a tensor whose shape is not its parameter's."""
        return "cut" if row.excess(tensor.shape) > 0 else "refused"

    @abstractmethod
    def borrows(self, name: str, draft: Checkpoint, in_engine: DraftSpec, is_stored: bool) -> str | None:
        """The target's tensor that it uses as the draft's embedding table or head. None if it uses the draft's own."""

    def taps(self, draft: Checkpoint, flags: Flags) -> Taps | None:
        """The taps that it asks the target for. None if they depend on a target that is not given."""
        if (target := draft.target) is None:
            return None
        return shifted(draft.algorithm.default_taps(target), self.release.capture(target.architecture).default_shift)

    def launched_taps(self, draft: Checkpoint) -> Taps | None:
        return self.taps(draft, self.needed_flags(draft, Flags()))

    def other_issues(self, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterable[Issue]:
        """What goes wrong in this engine that the methods above do not show."""
        return ()

    def effect_of(self, finding: Issue, draft: Checkpoint) -> Issue:
        """A rule declares its finding's effect for the engines that load a checkpoint through transformers."""
        return finding

    def gpu_issues(self, draft: Checkpoint, flags: Flags) -> Iterable[Issue]:
        """What goes wrong on some GPUs only."""
        return ()

    def window_fix(self, draft: Checkpoint) -> str | None:
        """How to give the draft its sliding window, in an engine that takes it from a flag."""
        return None

    def forced_dtype(self, target: TargetSpec | None) -> str | None:
        """The type in which it runs this target and the draft, whatever their configs and the flags say."""
        return None

    def context_cap(self, draft: Checkpoint) -> int | None:
        """The length to which it shortens the server's context for this draft, if it does so by itself."""
        return None

    def splits(self, spec: DraftSpec, tp: int) -> dict[str, bool]:
        """Each config size that it splits over `tp` GPUs, and whether that works."""
        splits = {name: getattr(spec, name) % tp == 0 for name in ("num_attention_heads", "intermediate_size")}
        groups = spec.num_key_value_heads
        splits["num_key_value_heads"] = spec.mla or groups % tp == 0 or tp % groups == 0  # fewer than tp are copied
        for name in ("vocab_size", "draft_vocab_size"):
            splits[name] = math.ceil(getattr(spec, name) / _VOCABULARY_PADDING) * _VOCABULARY_PADDING % tp == 0
        return splits

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        """What `fix` must write so that this engine reads the draft as it is meant, with these taps.

        It raises `EngineFailure` if there is no way to write that.
        """
        spec, classes = draft.from_weights, self.release.draft_classes
        if classes and not spec.trainer_format.nested and self.layer_kind(spec.architecture) != spec.layer_kind:
            names = [name for name, kind in classes.items() if kind == spec.layer_kind]
            if not names:
                raise EngineFailure(f"has no draft class with a {spec.layer_kind} layer")
            best = spec.portable_class if spec.portable_class in names else names[0]
            yield ("architectures",), [best], f"the class that {self.title} has for these tensors"
        if self.release.transformers == 4:
            yield from transformers_4_edits(draft)
        for path, value in required_setting_edits(self.release, draft):
            yield path, value, f"{self.title} reads this setting here"

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        """The flags that `launch` prints. Of those asked for, it keeps the split and the number of draft tokens."""
        flags = Flags(tp=asked.tp, draft_tokens=asked.draft_tokens or Flags.draft_tokens)
        return replace(flags, remote_code=needs_remote_code(self.release, draft))

    @abstractmethod
    def command(self, serving: Serving, flags: Flags) -> str:
        """The shell line that serves the draft."""

    def notes(self, draft: Checkpoint, serving: Serving, flags: Flags) -> Iterable[str]:
        """What the user should know before running that command."""
        return ()
