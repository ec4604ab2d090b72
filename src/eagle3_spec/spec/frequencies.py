"""RoPE's frequencies and amplitude, for every scaling type in the contract."""

import math

from eagle3_spec.spec.rope import Rope


def frequencies(rope: Rope, width: int, length: int) -> list[float]:
    """Radians per position for each pair of channels, in a sequence of this length."""
    theta = _dynamic_theta(rope, width, length) if rope.kind == "dynamic" else rope.theta
    plain = [theta ** (-2 * pair / width) for pair in range(width // 2)]
    if rope.kind == "longrope":
        divisors = rope.options.long_factor if length > rope.original_length else rope.options.short_factor
        return [speed / divisor for speed, divisor in zip(plain, divisors or [], strict=True)]
    shares = [_scaled_share(rope, width, pair, speed) for pair, speed in enumerate(plain)]
    return [speed * (1 - share + share / rope.factor) for speed, share in zip(plain, shares, strict=True)]


def amplitude(rope: Rope) -> float:
    options = rope.options
    if rope.kind not in ("yarn", "longrope"):
        return 1.0
    if options.attention_factor:
        return options.attention_factor
    if rope.kind == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(max(rope.original_length, 2)))
    if options.mscale and options.mscale_all_dim:
        return magnitude(rope, options.mscale) / magnitude(rope, options.mscale_all_dim)
    return magnitude(rope, 1.0)


def magnitude(rope: Rope, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))


def _dynamic_theta(rope: Rope, width: int, length: int) -> float:
    stretch = rope.options.alpha or rope.factor * (max(length / rope.max_length, 1) - 1) + 1
    return float(rope.theta * stretch ** (width / max(width - 2, 1)))


def _scaled_share(rope: Rope, width: int, pair: int, speed: float) -> float:
    """How far a pair is slowed by the factor: 0 not at all, 1 in full."""
    options = rope.options
    if rope.kind == "llama3":
        turns = rope.original_length * speed / math.tau
        return 1 - _ramp(turns, options.low_freq_factor or 1, options.high_freq_factor or 4)
    if rope.kind == "yarn":
        low, high = (_pair_with(rope, width, turns) for turns in (options.beta_fast or 32, options.beta_slow or 1))
        if options.truncate:
            low, high = math.floor(low), math.ceil(high)
        return _ramp(pair, max(low, 0), min(high, width - 1))
    return 1.0 if rope.kind == "linear" else 0.0


def _pair_with(rope: Rope, width: int, turns: float) -> float:
    """The pair of channels that makes so many turns over the original context."""
    return width * (math.log(rope.original_length) - math.log(turns * math.tau)) / (2 * math.log(rope.theta))


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 1e-3), 0.0), 1.0)
