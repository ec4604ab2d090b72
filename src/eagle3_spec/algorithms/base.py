"""The interface of a drafting algorithm. Code outside `algorithms/` uses an algorithm only through this interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from eagle3_spec.report.validation import Contract
from eagle3_spec.spec.config.formats import TrainerFormat
from eagle3_spec.spec.config.gguf import Architecture
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.settings import Setting
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensor_names import TensorNames
from eagle3_spec.spec.tensors.packed import Tensors
from eagle3_spec.spec.tensors.table import Row
from eagle3_spec.spec.training_record import TrainingRecord

if TYPE_CHECKING:
    from eagle3_spec.algorithms.training import Trainer
    from eagle3_spec.checkpoint.draft import Checkpoint
    from eagle3_spec.rules.registry import Rule
    from eagle3_spec.runtime.proposer import Proposer


class TrainedValue(NamedTuple):
    """A value that SpecForge trained with, although the config has another value or none."""

    path: ConfigPath
    value: Any
    """`ABSENT` if SpecForge trained as if the config did not have the key."""
    reason: str
    ignored_setting: str | None = None
    """The setting's name, if SpecForge ignores it and its own exporter still copies it."""


class Algorithm(ABC):
    """A drafting algorithm, such as EAGLE-3. A subclass sets the attributes, and implements the abstract methods."""

    name: str
    """The algorithm's name in the engines' flags and in speculators' configs."""
    title: str
    """The algorithm's name in messages."""
    article: str = "a"
    schema: str
    """The name of the newest JSON Schema for a standard config."""
    how_to_recognise: str
    """A sentence that tells a user what the files of such a draft look like."""
    spec_class: type[DraftSpec]
    names: TensorNames
    classes: Mapping[str, str]
    """For each kind of layer (`DraftSpec.layer_kind`), the class name that the most engines accept."""
    model_types: Sequence[str]
    """The values of model_type with which the engines are known to load a draft. The first is the usual one."""
    taps_key: ConfigPath
    """The config key in which `fix` lists the taps, unless an engine needs them in another key."""
    informational_keys: tuple[str, ...] = ()
    """The config keys that trainers write for information only. No engine reads them."""
    has_default_taps: bool = False
    """Whether the trainers and the engines agree on the taps of a config that lists none."""
    has_speedup_measurements: bool = False
    """Whether `estimate` was fitted to measurements of such drafts."""
    needs_attention: bool = False
    """Whether the newest token enters the layer only through the attention, so that no draft can do without it."""
    gguf: Architecture | None = None
    """The way in which llama.cpp stores such a draft. None if llama.cpp does not support the algorithm."""

    @property
    def a_draft(self) -> str:
        """The words for one draft in a message, such as "an EAGLE-3 draft"."""
        return f"{self.article} {self.title} draft"

    @property
    @abstractmethod
    def formats(self) -> Sequence[TrainerFormat]:
        """The formats in which trainers write the config."""

    @property
    def settings(self) -> dict[str, Setting]:
        return self.spec_class.all_settings()

    @property
    def rules(self) -> Sequence[Rule]:
        """The algorithm's own rules, and the shared rules that it extends."""
        return ()

    @property
    def trainers(self) -> Mapping[str, Trainer]:
        """The trainers that `init` can write a config for, by name."""
        return {}

    @abstractmethod
    def matches(self, config: dict[str, Any], tensors: Tensors) -> bool:
        """Return whether the files are a draft of this algorithm. `tensors` is empty if only the config is read."""

    def unsupported_variant(self, config: dict[str, Any], tensors: Tensors, files: Collection[str]) -> str | None:
        """Describe the draft, as in "a DFlash2 draft", if not even its config can be checked."""
        return None

    def unsupported_structure(self, config: dict[str, Any], tensors: Tensors) -> str | None:
        """Describe a part of the draft that the tensor table has no rows for, if there is one."""
        return None

    @abstractmethod
    def read_config(self, config: dict[str, Any]) -> ParsedConfig:
        """Find the config's trainer format, and check each field against that format's model."""

    @abstractmethod
    def build_spec(self, parsed: ParsedConfig, target: TargetSpec | None) -> DraftSpec:
        """Return the draft that the config describes: the shared decoder, and this algorithm's options."""

    def parse(self, config: dict[str, Any], target: TargetSpec | None = None) -> DraftSpec:
        return self.build_spec(self.read_config(config), target)

    def trained_values(
        self, config: dict[str, Any], record: TrainingRecord, is_trained_config: bool
    ) -> list[TrainedValue]:
        """Return the changes that make the config describe what SpecForge trained, for a training state."""
        return []

    def recorded_taps(self, record: TrainingRecord, target: TargetSpec | None) -> Taps | None:
        """Return the taps that a SpecForge run captured, or None if its training state does not show them."""
        return None

    def explicit_keys(self, spec: DraftSpec, taps: Taps | None) -> Iterable[tuple[ConfigPath, Any]]:
        """Return the keys that `fix` writes when it converts a speculators config, whose keys and defaults differ."""
        return ()

    def contract(self, draft: Checkpoint) -> Contract | None:
        """Return the lowest schema version (`--contract`) that the draft meets. The draft's config must be valid."""
        return None

    @abstractmethod
    def tensors(self, spec: DraftSpec, stored: Collection[str]) -> Iterable[Row]:
        """Yield the row of each tensor that the draft must or may have.

        The names in `stored` select between equivalent forms, such as fused and separate projections.
        """

    @abstractmethod
    def model(self, spec: DraftSpec, stored: Collection[str]) -> Proposer:
        """Build the torch model, without loading weights. torch is optional, so import it inside this method."""

    def default_taps(self, target: TargetSpec) -> Taps:
        """Return the taps that the engines use if the config lists none. Empty if there is no such default."""
        return ()

    def could_be_default_taps(self, taps: Taps) -> bool:
        """Return whether these are the default taps for a target with some number of layers."""
        return False

    def id_lists(self, parsed: ParsedConfig) -> Mapping[ConfigPath, Sequence[int]]:
        """Return the config's lists of target layer ids, unchanged, by their paths."""
        return self.build_spec(parsed, None).ids

    def ids_for_taps(self, spec: DraftSpec, target: TargetSpec | None, path: ConfigPath, taps: Taps) -> Taps | None:
        """Return the layer ids that mean these taps in the config key `path`, or None if there are no such ids."""
        return taps
