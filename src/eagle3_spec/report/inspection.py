"""What `inspect` returns."""

from typing import Literal

from pydantic import Field

from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.validation import Parameters
from eagle3_spec.report.vocab import Script

Origin = Literal["own", "tied", "target"]
# The keys of `Inspection.components` in display order, each with the roles in the tensor table that it adds up.
COMPONENTS = {
    "embedding": ("embedding",),
    "fc": ("fc",),
    "attention: query, output": ("query", "output"),
    "attention: key, value": ("key_value",),
    "MLP": ("mlp",),
    "norms": ("norm",),
    "head": ("head",),
    "Markov head": ("markov",),
    "confidence head": ("confidence",),
    "vocabulary maps": ("map",),
}


class RopeSettings(Record):
    """The draft's RoPE, whichever keys its config uses for it."""

    type: str = Field(description="The scaling type. default means no scaling.")
    theta: float = Field(description="The RoPE base.")
    factor: float | None = Field(description="The factor by which the context is extended. Null without scaling.")
    partial_rotary_factor: float = Field(description="The fraction of each head's channels that RoPE rotates.")


class Memory(Record):
    """The memory that the draft adds on each GPU. Activations and CUDA graphs are not counted."""

    tp: int = Field(description="The tensor-parallel size.")
    cached_tokens: int = Field(description="The tokens in the key/value cache. 0 if no number was given.")
    weights_bytes: int = Field(description="One GPU's share of the draft's own tensors.")
    cache_bytes: int = Field(description="One GPU's share of the draft's key/value cache.")
    total_bytes: int = Field(description="The sum of the weights and the cache.")
    splits: bool = Field(description="False if SGLang or vLLM cannot split the draft over that many GPUs.")


class Inspection(Result):
    """The spec sheet of a draft. If its config and its weights disagree, the sheet describes the weights."""

    inspect_version: Literal[1] = Field(default=1, description="The version of this format.")
    source: Text = Field(description="The checkpoint, as it was given.")
    revision: str | None = Field(description="The commit that was read, for a Hub source.")
    dialect: str = Field(description="The trainer format of the config.")
    contract: str | None = Field(description="The lowest schema version that the draft meets.")
    errors: int = Field(description="The number of errors that validate finds without reading the weights' values.")
    files: dict[Text, int] = Field(description="The size of each file, in bytes.")
    architecture: dict[str, int | float | Text | None] = Field(description="The settings, as they are displayed.")
    aux_states: int = Field(description="The number of target states that the draft reads.")
    aux_ids: dict[str, list[int]] = Field(description="The lists of aux layer ids, by a label for display.")
    taps: list[int] | None = Field(
        description="The taps in the config. Null if they depend on a target that was not given."
    )
    vocab_size: int = Field(description="The size of the target's vocabulary.")
    draft_vocab_size: int = Field(description="The number of tokens that the draft can propose.")
    embedding: str = Field(description="embedding_origin, as it is displayed.")
    head: str = Field(description="head_origin, as it is displayed.")
    parameters: Parameters = Field(description="The parameter count.")
    components: dict[str, int] = Field(description="The parameters of each part, by a label for display.")
    kv_cache_bytes_per_token: int = Field(description="The draft's own key/value cache, for one token.")
    launch: dict[str, Launch] = Field(description="With a target, the command for each engine.")
    # These keys have defaults so that a sheet which was stored without them still opens.
    algorithm: str | None = Field(default=None, description="The drafting algorithm: eagle3, dflash or dspark.")
    embedding_origin: Origin | None = Field(default=None, description="Whose embedding table the draft uses.")
    head_origin: Origin | None = Field(
        default=None, description="Whose lm_head the draft uses. tied means the embedding table."
    )
    rope: RopeSettings | None = Field(default=None, description="The RoPE settings.")
    options: list[str] = Field(default=[], description="The flags that are on, such as attention_bias.")
    aux_ids_by_pointer: dict[str, list[int]] = Field(default={}, description="The lists of ids, by JSON Pointer.")
    parameters_by_role: dict[str, int] = Field(default={}, description="The parameters of each part, by its role.")
    weights_bytes: int | None = Field(
        default=None, description="The size of the tensors. Without weights, it is computed from the config."
    )
    scripts: dict[str, Script] | None = Field(
        default=None,
        description="The draft vocabulary's tokens by script. Null without weights, or if the target's tokenizer is "
        "not on this machine.",
    )
    target_kv_cache_bytes_per_token: int | None = Field(
        default=None,
        description="The target's key/value cache for one token, in the draft's dtype. Only layers that attend to the "
        "whole context count. Null without a target.",
    )
    embedding_is_copy: bool = Field(
        default=False, description="True if the draft stores an embedding table whose sampled rows equal the target's."
    )
    memory: Memory | None = Field(
        default=None, description="The memory on each GPU. Null unless tp or cached_tokens is given."
    )
