"""What SGLang and vLLM have in common when they serve a DFlash or DSpark draft."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.algorithms.dflash.config import standard_config
from eagle3_spec.algorithms.dflash.formats import TRANSFORMERS
from eagle3_spec.algorithms.dflash.parse import first_value
from eagle3_spec.algorithms.dflash.spec import OPTIONS_KEY, BlockSpec, as_block
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import ConfigEdit, Engine
from eagle3_spec.engines.config import spec_through_transformers
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.engines.rope import llama_rope, parsed_rope
from eagle3_spec.facts.releases import Release, has_block_facts, load_block_release
from eagle3_spec.spec.draft import DraftSpec, Taps, shifted
from eagle3_spec.spec.paths import lookup
from eagle3_spec.wording import clip, count, show

# The engines count a sliding window back from each row, which hides a few of the oldest positions that the trainers
# show to the draft. That counts as a problem only if those positions are over this share of the window.
_MAX_MASKED_SHARE = 1 / 8
_EDITED_SETTINGS = (
    *("mask_token_id", "sample_from_anchor", "causal_layers", "is_neox_style"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
)


def config_value(draft: Checkpoint, *keys: str, default: Any = None) -> Any:
    """Return the value of the first of these keys that the config sets. A dot separates the parts of a nested key."""
    return first_value(standard_config(draft.parsed), *(tuple(key.split(".")) for key in keys), default=default)


def masked_positions(trained: BlockSpec, windows: dict[int, int]) -> int | None:
    """Return how many positions of the trained window the engine hides from the last row of the block.

    Return None if the engine has other windows than the config sets.
    """
    extra = 1 if trained.trainer_format is TRANSFORMERS else 0
    if {layer: size + extra for layer, size in windows.items()} != trained.windows:
        return None
    if trained.window_kind == "context":  # SpecForge also shows the rows of a block that is longer than the window
        return max([0, *(trained.block_size - size for size in windows.values())])
    return trained.block_size if trained.window_kind == "anchor" else extra


class BlockEngine(Engine):
    """An engine's loader for DFlash and DSpark drafts. Its `layer_kind` is the engine's method, dflash or dspark."""

    algorithms = ("dflash", "dspark")
    uses_target_backend = False

    @classmethod
    def load(cls, version: str) -> Release:
        return load_block_release(cls.name, version)

    def can_check(self, algorithm: Algorithm) -> bool:
        return super().can_check(algorithm) and has_block_facts(self.name, self.release.version)

    def method(self, draft: Checkpoint) -> str:
        return self.layer_kind(draft.from_config.architecture) or draft.algorithm.name

    @abstractmethod
    def block_settings(self, draft: Checkpoint) -> dict[str, Any]:
        """Return the fields of `BlockSpec` that this engine reads in its own way, including `windows`."""

    def build_block_draft(self, draft: Checkpoint) -> BlockSpec:
        """Return the draft that the engine builds, for a config that the engine accepts."""
        method = self.method(draft)
        trained = as_block(draft.from_config)
        rope = llama_rope(self.release, parsed_rope(self.release, draft, method), trained.rotary_width)
        spec = as_block(spec_through_transformers(self.release, draft, method, rope))
        settings: dict[str, Any] = {"window_kind": "row"} | self.block_settings(draft)
        masked = masked_positions(trained, settings["windows"])
        if masked is not None and all(masked <= _MAX_MASKED_SHARE * size for size in trained.windows.values()):
            settings |= {"windows": trained.windows, "window_kind": trained.window_kind}
        # The command sets the block size, and `other_issues` checks it.
        return replace(spec, qk_norm=True, tie_word_embeddings=False, block_size=trained.block_size, **settings)

    def require_known_class(self, draft: Checkpoint) -> None:
        if self.layer_kind(architecture := draft.from_config.architecture) is None:
            raise EngineFailure(
                f"does not recognise the architecture {clip(architecture)}", "class", ("architectures",)
            )

    def describe_difference(self, name: str, trained: DraftSpec, in_engine: DraftSpec) -> str | None:
        trained, served = as_block(trained), as_block(in_engine)
        if name == "mask_token_id":
            return f"fills the block with the token {served.mask_token_id} instead of {trained.mask_token_id}"
        if name == "sample_from_anchor":
            rows = [f"row {spec.first_predicting_row}" for spec in (served, trained)]
            return (
                f"takes the first draft token from {rows[0]} of the block, but the draft was trained to predict it in "
                f"{rows[1]} (sample_from_anchor). Every draft token is then off by one position"
            )
        if name == "causal_layers":
            layers = [spec.describe_causal_layers() for spec in (served, trained)]
            return f"makes the block's attention causal in {layers[0]}, but in training it was causal in {layers[1]}"
        if name == "sliding_window" and (masked := masked_positions(trained, dict(served.windows))):
            size = next(iter(served.windows.values()))
            return (
                f"counts the sliding window of {size} differently from the trainer, and so hides up to "
                f"{count(masked, 'position')} that the draft saw in training"
            )
        return None

    def block_issues(self, draft: Checkpoint, draft_tokens: int | None, fix: str) -> Iterator[Issue]:
        """Yield the issues that both engines have. `fix` says how to draft the trained number of tokens."""
        spec = as_block(draft.from_config)
        if draft_tokens and draft_tokens > (limit := spec.default_draft_tokens):
            reason = f"drafts {draft_tokens} tokens in each round, but the draft was trained to predict only {limit}"
            yield Issue("degrades", reason, path=spec.path_of("block_size"), fix=fix)
        if spec.quantised:
            yield Issue("unknown", f"has not been tested with a quantised {spec.algorithm.title} draft")

    def remarks(self, draft: Checkpoint, flags: Flags) -> Iterator[str]:
        spec = as_block(draft.from_config)
        is_shorter = flags.draft_tokens and flags.draft_tokens < spec.default_draft_tokens
        if flags.draft_tokens and is_shorter and len(spec.causal_layers) < spec.num_hidden_layers:
            yield (
                f"The draft was trained with {spec.default_draft_tokens} draft tokens, but this command uses "
                f"{flags.draft_tokens}. `eagle3-spec probe --steps {flags.draft_tokens}` measures the effect"
            )

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        limit = draft.from_config.default_draft_tokens
        return replace(super().needed_flags(draft, asked), draft_tokens=min(asked.draft_tokens or limit, limit))

    def required_config_edits(self, draft: Checkpoint, taps: Taps | None) -> Iterator[ConfigEdit]:
        spec = as_block(draft.from_weights)
        if spec.trainer_format.is_speculators:  # `fix` converts such a config if an engine misreads it
            return
        if self.layer_kind(spec.architecture) != spec.layer_kind:
            yield ("architectures",), [spec.portable_class], f"{self.title} loads this draft only under this class name"
            if "sample_from_anchor" in spec.defaulted and spec.algorithm.name != spec.layer_kind:
                yield ("sample_from_anchor",), spec.sample_from_anchor, "the default of the original class"
        settings = self.block_settings(draft)
        nested_mask = (OPTIONS_KEY, "mask_token_id")
        if lookup(draft.parsed.data, nested_mask) is None and spec.mask_token_id is not None:
            yield nested_mask, spec.mask_token_id, "if this key is null, the engines ignore the top-level key"
        for name in _EDITED_SETTINGS:
            if settings[name] != getattr(spec, name):
                for path, value in spec.portable_keys(name).items():
                    yield path, value, f"{self.title} reads the setting from this key"
        if taps and (not spec.ids or self.launched_taps(draft) != taps):
            path = spec.algorithm.taps_key
            yield path, list(shifted(taps, -1)), f"makes {self.title} read the target after layers {show(taps)}"
