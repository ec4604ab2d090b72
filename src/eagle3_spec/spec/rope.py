"""RoPE as transformers 5 has it: which of a config's spellings wins, and the frequencies that follow."""

import math
from dataclasses import dataclass

from eagle3_spec.spec.config.models import LayerConfig, RopeConfig
from eagle3_spec.spec.settings import DEFAULT_THETA

ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
ALSO_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
"""The keys of those objects that may also stand beside them."""
NEEDED_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
UNSCALED_YARN = {"mscale": 0.0, "mscale_all_dim": 0.0, "attention_factor": 1.0}
"""With these options, YaRN changes the frequencies alone."""


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    share: float
    """The share of a head's channels that rotates."""
    original_length: float
    max_length: int
    options: RopeConfig

    @property
    def factor(self) -> float:
        return self.options.factor or self.max_length / self.original_length


def kind_of(options: RopeConfig) -> str:
    """The scaling type. On text, mrope is the default type."""
    kind = options.rope_type if "rope_type" in options.model_fields_set else options.type
    return "default" if kind == "mrope" else kind


def active_key(config: LayerConfig) -> str:
    """A non-empty rope_scaling replaces rope_parameters whole."""
    return "rope_scaling" if config.rope_scaling and config.rope_scaling.model_fields_set else "rope_parameters"


def resolve_rope(config: LayerConfig) -> Rope:
    options: RopeConfig = getattr(config, active_key(config)) or RopeConfig()
    original = config.original_max_position_embeddings or options.original_max_position_embeddings
    return Rope(
        kind=kind_of(options),
        theta=options.rope_theta or config.rope_theta or DEFAULT_THETA,
        share=options.partial_rotary_factor or config.partial_rotary_factor or 1.0,
        original_length=original or config.max_position_embeddings,
        max_length=config.max_position_embeddings,
        options=options,
    )


def frequencies(rope: Rope, width: int, length: int) -> list[float]:
    """Radians per position for each pair of channels, in a sequence of this length."""
    theta = _dynamic_theta(rope, width, length) if rope.kind == "dynamic" else rope.theta
    plain = [theta ** (-2 * pair / width) for pair in range(width // 2)]
    if rope.kind == "longrope":
        divisors = rope.options.long_factor if length > rope.original_length else rope.options.short_factor
        return [frequency / divisor for frequency, divisor in zip(plain, divisors or [], strict=False)]
    shares = [_scaled_share(rope, width, pair, frequency) for pair, frequency in enumerate(plain)]
    return [frequency * (1 - share + share / rope.factor) for frequency, share in zip(plain, shares, strict=True)]


def amplitude(rope: Rope) -> float:
    """The factor on the cosines and sines."""
    options = rope.options
    if rope.kind not in ("yarn", "longrope"):
        return 1.0
    if options.attention_factor:
        return options.attention_factor
    if rope.kind == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(max(rope.original_length, 2)))
    if options.mscale and options.mscale_all_dim:
        return yarn_mscale(rope, options.mscale) / yarn_mscale(rope, options.mscale_all_dim)
    return yarn_mscale(rope, 1.0)


def yarn_mscale(rope: Rope, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))


def _dynamic_theta(rope: Rope, width: int, length: int) -> float:
    stretch = rope.options.alpha or rope.factor * (max(length / rope.max_length, 1) - 1) + 1
    return float(rope.theta * stretch ** (width / max(width - 2, 1)))


def _scaled_share(rope: Rope, width: int, pair: int, frequency: float) -> float:
    """How far a pair is slowed by the factor: 0 not at all, 1 in full."""
    options = rope.options
    if rope.kind == "llama3":
        turns = rope.original_length * frequency / math.tau
        return 1 - _ramp(turns, options.low_freq_factor or 1, options.high_freq_factor or 4)
    if rope.kind == "yarn":
        low, high = (_pair_index(rope, width, turns) for turns in (options.beta_fast or 32, options.beta_slow or 1))
        if options.truncate:
            low, high = math.floor(low), math.ceil(high)
        return _ramp(pair, max(low, 0), min(high, width - 1))
    return 1.0 if rope.kind == "linear" else 0.0


def _pair_index(rope: Rope, width: int, turns: float) -> float:
    """The index of the pair of channels that rotates this many times over the original context."""
    return width * (math.log(rope.original_length) - math.log(turns * math.tau)) / (2 * math.log(rope.theta))


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0.0), 1.0)
