"""The rotary settings that a config's several spellings come to, by the precedence of transformers 5."""

from dataclasses import dataclass

from eagle3_spec.spec.config import LayerConfig, RopeConfig

DEFAULT_THETA = 10000.0
# These dialects' trainers use the default base, whatever the config says.
DEFAULT_THETA_TRAINERS = ("eagle", "angelslim")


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

    @property
    def yarn_limit(self) -> int | None:
        return int(self.original_length * self.factor) if self.kind == "yarn" else None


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
