"""A draft and its target, as the engines' readers see them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.engines.taps import TrainedTaps, trained_taps
from eagle3_spec.io.arrays import has_numbers, read_vector
from eagle3_spec.report import Finding
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.layout import Layout, match_tensors
from eagle3_spec.spec.maps import VocabMaps
from eagle3_spec.spec.names import portable_name
from eagle3_spec.spec.parse import ParsedConfig
from eagle3_spec.spec.rope import DEFAULT_THETA_TRAINERS
from eagle3_spec.spec.table import HEAD, usual_rows
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.tensors import StoredTensor
from eagle3_spec.target import Likeness, Target

_ASSUMED_TYPES = {"offsets": "I64", "mask": "BOOL"}


@dataclass
class Case:
    checkpoint: Checkpoint
    parsed: ParsedConfig
    declared: DraftSpec
    target_files: Target | None
    findings: Sequence[Finding]
    """What the contract's rules have found."""
    maps: VocabMaps | None
    _likenesses: dict[str, Likeness | None] = field(default_factory=dict)

    @property
    def target(self) -> TargetSpec | None:
        return self.target_files.spec if self.target_files else None

    @property
    def has_weights(self) -> bool:
        return self.checkpoint.layout is not None

    @cached_property
    def stored(self) -> list[StoredTensor]:
        """In the order in which the engines load them. Without weights, those that the config suggests."""
        if self.has_weights and (weights := self.checkpoint.weights):
            return sorted([*weights.tensors.values(), *weights.shadowed], key=lambda tensor: tensor.file)
        spec = self.declared
        # A null draft_vocab_size, or a tied full vocabulary, says that there is no head to store.
        borrowed = not spec.reduced and (
            spec.tie_word_embeddings or self.parsed.data.get("draft_vocab_size", 0) is None
        )
        return [
            StoredTensor(
                portable_name(row.name, spec.num_hidden_layers), _ASSUMED_TYPES.get(row.kind, "BF16"), row.shape, "", 0
            )
            for row in usual_rows(spec)
            if not (borrowed and row.name == HEAD)
        ]

    @cached_property
    def layout(self) -> Layout:
        """The draft's own meaning, which each engine's reading is held against."""
        if self.checkpoint.layout is not None:
            return self.checkpoint.layout
        return match_tensors(self.declared, {tensor.name: tensor for tensor in self.stored}, frozenset(), True)

    @cached_property
    def trained(self) -> TrainedTaps:
        return trained_taps(self.declared, self.target)

    @property
    def rope_is_in_doubt(self) -> bool:
        """No base is stated, and the target's is another."""
        spec = self.declared
        differs = self.target is not None and self.target.rope_theta not in (None, spec.rope.theta)
        return differs and "rope_theta" in spec.defaulted and spec.dialect not in DEFAULT_THETA_TRAINERS

    def maps_overshoot(self, vocab_size: int | None = None) -> bool:
        """Whether the draft can propose a token beyond this vocabulary, by default its own."""
        spec = self.layout.spec
        highest = max(self.maps.targets) if self.maps and self.maps.targets else spec.draft_vocab_size - 1
        return highest >= (vocab_size or spec.vocab_size)

    def errors(self, *rules: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.rule in rules and finding.severity == "error"]

    def likeness(self, name: str) -> Likeness | None:
        """How the draft's own embedding or head compares with the target's. None where that cannot be told."""
        if name not in self._likenesses:
            own = self.layout.tensors[name] if self.has_weights and self.layout.fits(name) else None
            self._likenesses[name] = None
            if self.target_files and own and self.checkpoint.is_whole(own):
                self._likenesses[name] = self.target_files.compare(name, self.checkpoint.source, own)
        return self._likenesses[name]

    def same_vector(self, one: StoredTensor, other: StoredTensor) -> bool:
        """Whether two norm weights hold the same values."""
        if (
            not self.has_weights
            or one.shape != other.shape
            or one.dtype != other.dtype
            or len(one.shape) != 1
            or not has_numbers(one)
        ):
            return False
        source = self.checkpoint.source
        return read_vector(source, one) == read_vector(source, other)
