"""EAGLE-3's implementation of the `Algorithm` interface. The other modules in this package do the work."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from eagle3_spec.algorithms.base import Algorithm, TrainedValue
from eagle3_spec.algorithms.eagle3 import identity, parse, specforge
from eagle3_spec.algorithms.eagle3.config import PORTABLE_CLASSES
from eagle3_spec.algorithms.eagle3.config_v1 import ConfigV1, features_beyond_v1
from eagle3_spec.algorithms.eagle3.formats import FORMATS, GGUF_ARCHITECTURE
from eagle3_spec.algorithms.eagle3.spec import TOP_LEVEL_IDS, Eagle3Spec, as_eagle3
from eagle3_spec.algorithms.eagle3.taps import could_be_default, default_taps, ids_for_taps
from eagle3_spec.algorithms.eagle3.tensors import NAMES, tensor_rows
from eagle3_spec.report.validation import Contract
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.config.parse import ParsedConfig, violations_of
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors.packed import Tensors
from eagle3_spec.spec.tensors.table import Row
from eagle3_spec.spec.training_record import TrainingRecord

if TYPE_CHECKING:
    from eagle3_spec.algorithms.training import Trainer
    from eagle3_spec.checkpoint.draft import Checkpoint
    from eagle3_spec.rules.registry import Rule
    from eagle3_spec.runtime.proposer import Proposer


class Eagle3(Algorithm):
    name = "eagle3"
    title = "EAGLE-3"
    article = "an"
    schema = "config/v2"
    how_to_recognise = (
        "An EAGLE-3 draft has LlamaForCausalLMEagle3 or draft_vocab_size in its config, and hidden_norm in its weights."
    )
    spec_class = Eagle3Spec
    formats = FORMATS
    names = NAMES
    classes = PORTABLE_CLASSES
    taps_key = TOP_LEVEL_IDS
    needs_attention = True
    informational_keys = ("step_num", "target_model_type")
    model_types = DRAFT_MODEL_TYPES
    has_default_taps = True
    has_speedup_measurements = True
    gguf = GGUF_ARCHITECTURE

    unsupported_structure = staticmethod(identity.unsupported_structure)
    read_config = staticmethod(parse.read_config)
    id_lists = staticmethod(parse.id_lists)
    default_taps = staticmethod(default_taps)
    could_be_default_taps = staticmethod(could_be_default)

    @property
    def rules(self) -> Sequence[Rule]:
        from eagle3_spec.algorithms.eagle3.rules import RULES  # imported late to avoid an import cycle

        return RULES

    @property
    def trainers(self) -> Mapping[str, Trainer]:
        from eagle3_spec.algorithms.eagle3.training import TRAINERS  # imported late, because only `init` needs it

        return TRAINERS

    def matches(self, config: dict[str, Any], tensors: Tensors) -> bool:
        return identity.other_model_kind(config, tensors) is None

    def build_spec(self, parsed: ParsedConfig, target: TargetSpec | None) -> DraftSpec:
        return parse.build_spec(self, parsed, target)

    def trained_values(
        self, config: dict[str, Any], record: TrainingRecord, is_trained_config: bool
    ) -> list[TrainedValue]:
        parsed = parse.read_config(config)
        return list(specforge.trained_values(parsed, parse.build_spec(self, parsed, None), record, is_trained_config))

    def recorded_taps(self, record: TrainingRecord, target: TargetSpec | None) -> Taps | None:
        return specforge.recorded_taps(record.layer_ids, target) if record.layer_ids else None

    def explicit_keys(self, spec: DraftSpec, taps: Taps | None) -> Iterable[tuple[ConfigPath, Any]]:
        return [(("norm_before_residual",), as_eagle3(spec).norm_before_residual)]

    def contract(self, draft: Checkpoint) -> Contract:
        parsed = draft.parsed
        if parsed.trainer_format.is_speculators or features_beyond_v1(draft) or violations_of(ConfigV1, parsed.data):
            return "v2"
        return "v1"

    def tensors(self, spec: DraftSpec, stored: Collection[str]) -> Iterable[Row]:
        return tensor_rows(as_eagle3(spec), stored)

    def model(self, spec: DraftSpec, stored: Collection[str]) -> Proposer:
        from eagle3_spec.algorithms.eagle3.model import Eagle3Draft  # torch is an optional dependency

        return Eagle3Draft(as_eagle3(spec), stored)

    def ids_for_taps(self, spec: DraftSpec, target: TargetSpec | None, path: ConfigPath, taps: Taps) -> Taps | None:
        return ids_for_taps(as_eagle3(spec), target, path, taps)


EAGLE3 = Eagle3()
