"""The implementation of the `Algorithm` interface for DFlash and DSpark. The other modules here do the work.

Every run imports this module. The config models are slow to import, so the methods import the modules that need them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from eagle3_spec.algorithms.base import Algorithm, TrainedValue
from eagle3_spec.algorithms.dflash import identity
from eagle3_spec.algorithms.dflash.spec import ID_OFFSETS, NESTED_IDS, TOP_LEVEL_IDS, BlockSpec, as_block
from eagle3_spec.algorithms.dflash.tensors import NAMES, tensor_rows
from eagle3_spec.spec.config.formats import TrainerFormat
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.draft import DraftSpec, Taps, shifted
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors.packed import Tensors
from eagle3_spec.spec.tensors.table import Row
from eagle3_spec.spec.training_record import TrainingRecord

if TYPE_CHECKING:
    from eagle3_spec.algorithms.training import Trainer
    from eagle3_spec.rules.registry import Rule
    from eagle3_spec.runtime.proposer import Proposer

_DSPARK_SETTINGS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


class DFlash(Algorithm):
    name = "dflash"
    title = "DFlash"
    how_to_recognise = "A DFlash or DSpark draft has block_size and mask_token_id in its config."
    schema = "dflash/v1"
    spec_class = BlockSpec
    names = NAMES
    classes = {"dflash": identity.DFLASH_CLASS, "dspark": identity.DEEPSPEC_CLASS}  # noqa: RUF012
    model_types = ("qwen3", "llama", identity.TRANSFORMERS_TYPE)
    taps_key = NESTED_IDS

    @property
    def formats(self) -> Sequence[TrainerFormat]:
        from eagle3_spec.algorithms.dflash.formats import FORMATS

        return FORMATS

    @property
    def rules(self) -> Sequence[Rule]:
        from eagle3_spec.algorithms.dflash.rules import RULES  # imported late to avoid an import cycle

        return RULES

    @property
    def trainers(self) -> Mapping[str, Trainer]:
        from eagle3_spec.algorithms.dflash.training import trainers_for  # imported late, because only `init` needs it

        return trainers_for(self.name)

    def matches(self, config: dict[str, Any], tensors: Tensors) -> bool:
        return identity.algorithm_name(config, tensors) == self.name

    def unsupported_variant(self, config: dict[str, Any], tensors: Tensors, files: Collection[str]) -> str | None:
        return identity.unsupported_variant(self.title, config, tensors, files)

    def read_config(self, config: dict[str, Any]) -> ParsedConfig:
        from eagle3_spec.algorithms.dflash import parse

        return parse.read_config(config)

    def id_lists(self, parsed: ParsedConfig) -> Mapping[ConfigPath, Sequence[int]]:
        from eagle3_spec.algorithms.dflash import parse

        return parse.id_lists(parsed)

    def build_spec(self, parsed: ParsedConfig, target: TargetSpec | None) -> DraftSpec:
        from eagle3_spec.algorithms.dflash import parse

        return parse.build_spec(self, parsed, target)

    def trained_values(
        self, config: dict[str, Any], record: TrainingRecord, is_trained_config: bool
    ) -> list[TrainedValue]:
        from eagle3_spec.algorithms.dflash import parse, specforge

        parsed = parse.read_config(config)
        return list(specforge.trained_values(parsed, parse.build_spec(self, parsed, None), record))

    def explicit_keys(self, spec: DraftSpec, taps: Taps | None) -> Iterator[tuple[ConfigPath, Any]]:
        block = as_block(spec)
        names = ("block_size", "mask_token_id", "sample_from_anchor", "causal_layers")
        for name in (*names, *(_DSPARK_SETTINGS if block.layer_kind == "dspark" else ())):
            yield from block.portable_keys(name).items()
        if taps:
            yield self.taps_key, list(shifted(taps, -ID_OFFSETS[self.taps_key]))

    def tensors(self, spec: DraftSpec, stored: Collection[str]) -> Iterable[Row]:
        return tensor_rows(as_block(spec), stored)

    def model(self, spec: DraftSpec, stored: Collection[str]) -> Proposer:
        from eagle3_spec.algorithms.dflash.model import BlockDraft  # torch is an optional dependency

        return BlockDraft(as_block(spec), stored)

    def ids_for_taps(self, spec: DraftSpec, target: TargetSpec | None, path: ConfigPath, taps: Taps) -> Taps | None:
        return shifted(taps, -ID_OFFSETS[path])


class DSpark(DFlash):
    name = "dspark"
    title = "DSpark"
    taps_key = TOP_LEVEL_IDS


DFLASH = DFlash()
DSPARK = DSpark()
