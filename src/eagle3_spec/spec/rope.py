"""Resolve a config's RoPE settings and compute the frequencies, in the same way as transformers 5."""

import math
from dataclasses import dataclass

from eagle3_spec.spec.config.models import LayerConfig, RopeConfig
from eagle3_spec.spec.settings import DEFAULT_THETA

ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
ALSO_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
"""The keys of rope_scaling and rope_parameters that a config may also set at its top level."""
NEEDED_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
UNSCALED_YARN = {"mscale": 0.0, "mscale_all_dim": 0.0, "attention_factor": 1.0}
"""The options with which YaRN changes the frequencies, but does not scale the attention."""


@dataclass(frozen=True)
class Rope:
    """The RoPE settings that are in effect, whichever keys they came from."""

    kind: str
    """The scaling type, such as default or yarn."""
    theta: float
    rotary_fraction: float
    """The fraction of each attention head's channels that RoPE rotates."""
    original_length: float
    """The context length before scaling extended it to `max_length`."""
    max_length: int
    options: RopeConfig

    @property
    def factor(self) -> float:
        return self.options.factor or self.max_length / self.original_length


def kind_of(options: RopeConfig) -> str:
    """Return the scaling type. mrope counts as default, because the two are the same on text."""
    kind = options.rope_type if "rope_type" in options.model_fields_set else options.type
    return "default" if kind == "mrope" else kind


def active_key(config: LayerConfig) -> str:
    """Return the key whose RoPE settings are in effect. A non-empty rope_scaling replaces all of rope_parameters."""
    return "rope_scaling" if config.rope_scaling and config.rope_scaling.model_fields_set else "rope_parameters"


def resolve_rope(config: LayerConfig) -> Rope:
    options: RopeConfig = getattr(config, active_key(config)) or RopeConfig()
    original_length = config.original_max_position_embeddings or options.original_max_position_embeddings
    return Rope(
        kind=kind_of(options),
        theta=options.rope_theta or config.rope_theta or DEFAULT_THETA,
        rotary_fraction=options.partial_rotary_factor or config.partial_rotary_factor or 1.0,
        original_length=original_length or config.max_position_embeddings,
        max_length=config.max_position_embeddings,
        options=options,
    )


def frequencies(rope: Rope, width: int, length: int) -> list[float]:
    """Return the radians per position for each pair of the `width` rotated channels, in a sequence of this length."""
    theta = _dynamic_theta(rope, width, length) if rope.kind == "dynamic" else rope.theta
    unscaled = [theta ** (-2 * pair / width) for pair in range(width // 2)]
    if rope.kind == "longrope":
        divisors = rope.options.long_factor if length > rope.original_length else rope.options.short_factor
        return [frequency / divisor for frequency, divisor in zip(unscaled, divisors or [], strict=False)]
    fractions = [_scaled_fraction(rope, width, pair, frequency) for pair, frequency in enumerate(unscaled)]
    return [
        frequency * (1 - fraction + fraction / rope.factor)
        for frequency, fraction in zip(unscaled, fractions, strict=True)
    ]


def amplitude(rope: Rope) -> float:
    """Return the factor that multiplies RoPE's cosines and sines."""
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
    """Return YaRN's attention scale. `weight` is the config's mscale or mscale_all_dim."""
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))


def _dynamic_theta(rope: Rope, width: int, length: int) -> float:
    stretch = rope.options.alpha or rope.factor * (max(length / rope.max_length, 1) - 1) + 1
    return float(rope.theta * stretch ** (width / max(width - 2, 1)))


def _scaled_fraction(rope: Rope, width: int, pair: int, frequency: float) -> float:
    """Return how much of the scaling factor applies to a pair of channels, from 0 (none) to 1 (all)."""
    options = rope.options
    if rope.kind == "llama3":
        rotations = rope.original_length * frequency / math.tau
        return 1 - _ramp(rotations, options.low_freq_factor or 1, options.high_freq_factor or 4)
    if rope.kind == "yarn":
        low = _pair_index(rope, width, options.beta_fast or 32)
        high = _pair_index(rope, width, options.beta_slow or 1)
        if options.truncate:
            low, high = math.floor(low), math.ceil(high)
        return _ramp(pair, max(low, 0), min(high, width - 1))
    return 1.0 if rope.kind == "linear" else 0.0


def _pair_index(rope: Rope, width: int, rotations: float) -> float:
    """Return the index of the pair of channels that rotates this many times over the original context."""
    return width * (math.log(rope.original_length) - math.log(rotations * math.tau)) / (2 * math.log(rope.theta))


def _ramp(value: float, low: float, high: float) -> float:
    """Return 0 below `low`, 1 above `high`, and a linear interpolation between them."""
    return min(max((value - low) / (high - low or 1e-3), 0.0), 1.0)
