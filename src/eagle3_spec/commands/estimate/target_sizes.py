"""Work out from a target's config how many weights a forward pass reads, and how large its KV cache is."""

import re
from dataclasses import dataclass
from typing import Any

from eagle3_spec.errors import CannotCheckError
from eagle3_spec.spec.target import TargetCache, first_positive_int, language_model, target_spec

QUANTISATIONS = {"bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "fp4": 4}
"""The bits for each weight, by the name that the user can give."""
# At 4 bits, the scales add about 6%.
_BYTES_PER_WEIGHT = {16: 2, 8: 1, 4: 0.53}
_FOUR_BITS = re.compile(r"fp4|int4|w4|bits': 4\b|4bit")
_EIGHT_BITS = re.compile(r"fp8|int8|w8|bits': 8\b|8bit")
_FP8 = re.compile(r"fp8|'type': 'float'")
# The keys under which quantisers list the modules that they left alone.
_SKIPPED_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert")
_SKIPS_ATTENTION = re.compile(r"(attn|attn\.q(_b)?_proj)[.*]*'")
_RECURRENT_KEY = re.compile(r"(linear|mamba|ssm)_|hybrid_override_pattern")


@dataclass(frozen=True, kw_only=True)
class TargetSizes:
    """The counts of weights leave out the norms, the routers and any vision encoder."""

    layers: int
    moe_layers: int
    dense_weights: int
    """The weights in the layers that every token uses: attention, dense MLPs and shared experts."""
    expert_weights: int
    """The weights of one routed expert, summed over all layers."""
    experts: int
    experts_per_token: int
    head_weights: int
    bits: int
    """The bits for each quantised weight, or 16."""
    only_experts_quantised: bool
    is_fp8: bool
    cache: TargetCache
    context_length: int
    heads: int
    attention_flops: int
    """The FLOPs that one token needs for each token of its context, in all layers."""
    unmodelled: list[str]
    """The target's features that the timing model does not describe."""

    @property
    def active_weights(self) -> int:
        """The weights in the layers that one token uses."""
        return self.dense_weights + self.experts_per_token * self.expert_weights

    def bytes_read(self, experts: float) -> float:
        """Return the bytes of weights that a forward pass reads if it uses this many experts of each layer."""
        quantised = _BYTES_PER_WEIGHT[self.bits]
        dense = 2 if self.only_experts_quantised else quantised
        return dense * self.dense_weights + 2 * self.head_weights + quantised * experts * self.expert_weights

    @property
    def stored_bytes(self) -> float:
        return self.bytes_read(self.experts) + 2 * self.head_weights  # the embedding table has the size of lm_head

    def cache_bytes(self, tp: int) -> float:
        """Return the bytes of 16-bit KV cache for one token on each GPU. Each GPU holds at least one whole head."""
        return 2 * self.cache.layers * self.cache.values_per_kv_head * max(self.cache.kv_heads / tp, 1)


def target_sizes(config: dict[str, Any], side_quantisation: dict[str, Any], quantisation: str | None) -> TargetSizes:
    """`side_quantisation` comes from a separate file. The user's `quantisation` overrides the files."""
    text_config = language_model(config)
    spec = target_spec(config)
    if not (spec.heads and spec.head_dim and spec.cache):
        raise CannotCheckError("The target's config has no num_attention_heads, so its speed cannot be estimated.")

    def size(*keys: str) -> int:
        return first_positive_int(text_config, *keys) or 0

    hidden = spec.hidden_size
    heads = spec.heads
    if rank := size("kv_lora_rank"):
        rope = size("qk_rope_head_dim")
        query_width = heads * (size("qk_nope_head_dim") + rope)
        query = size("q_lora_rank") * (hidden + query_width) or hidden * query_width
        key_value = hidden * (rank + rope) + rank * heads * (size("qk_nope_head_dim") + size("v_head_dim"))
        attention = query + key_value + heads * size("v_head_dim") * hidden
        flops_per_layer = 2 * heads * (2 * rank + rope)
    else:
        attention = 2 * hidden * spec.head_dim * (heads + spec.cache.kv_heads)
        flops_per_layer = 4 * heads * spec.head_dim

    experts = size("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    per_token = size("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k")
    if experts > 1 and not 0 < per_token <= experts:
        raise CannotCheckError("The target has experts, but no valid num_experts_per_tok. Check its config.json.")
    moe_layers = _moe_layers(text_config, spec.layers) if experts > 1 else 0
    mlp_size = size("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size", "n_inner") or 4 * hidden
    expert_size = size("moe_intermediate_size", "intermediate_size")
    # Llama 4 always has one shared expert, and its config does not say so.
    shared_experts = size("n_shared_experts", "num_shared_experts") or int(spec.text_type.startswith("llama4"))
    shared_size = size("shared_expert_intermediate_size", "shared_intermediate_size") or shared_experts * expert_size
    expert_input = size("routed_expert_hidden_size", "moe_latent_size") or hidden
    # Most MLPs have a gate matrix in addition to the up and down matrices.
    matrices = 2 if text_config.get("mlp_hidden_act") == "relu2" or "n_embd" in text_config else 3
    mlp_sizes = (spec.layers - moe_layers) * mlp_size + moe_layers * shared_size

    settings = side_quantisation | (found if isinstance(found := text_config.get("quantization_config"), dict) else {})
    described = quantisation or _describe_quantisation(settings, text_config.get("expert_dtype"))
    bits = 4 if _FOUR_BITS.search(described) else 8 if _EIGHT_BITS.search(described) else 16
    skips_attention = bool(_SKIPS_ATTENTION.search(str([settings.get(key) for key in _SKIPPED_KEYS])))
    unmodelled = {
        "recurrent or linear-attention layers": any(
            value and _RECURRENT_KEY.match(key) for key, value in text_config.items()
        ),
        "sparse attention": spec.sparse_attention or bool(text_config.get("sparse_attention_config")),
        "a quantisation method that eagle3-spec does not know": bool(settings) and bits == 16 and not quantisation,
    }
    return TargetSizes(
        layers=spec.layers,
        moe_layers=moe_layers,
        dense_weights=spec.layers * attention + matrices * hidden * mlp_sizes,
        expert_weights=matrices * expert_input * expert_size * moe_layers,
        experts=experts if moe_layers else 0,
        experts_per_token=per_token if moe_layers else 0,
        head_weights=hidden * spec.vocab_size,
        bits=bits,
        only_experts_quantised=bool(moe_layers) and skips_attention,
        is_fp8=bits == 8 and bool(_FP8.search(described)),
        cache=spec.cache,
        context_length=spec.context,
        heads=heads,
        attention_flops=spec.cache.layers * flops_per_layer,
        unmodelled=[feature for feature, is_present in unmodelled.items() if is_present],
    )


def _describe_quantisation(settings: dict[str, Any], expert_dtype: object) -> str:
    """Return the settings that concern the type of the weights, as text to search."""
    relevant = {
        key: value for key, value in settings.items() if value and key not in _SKIPPED_KEYS and "kv_" not in key
    }
    return f"{relevant} {expert_dtype}".lower()


def _moe_layers(text_config: dict[str, Any], layers: int) -> int:
    if isinstance(flags := text_config.get("moe_layer_freq"), list):
        return sum(map(bool, flags[:layers]))
    if isinstance(
        kinds := text_config.get("layers_block_type") or text_config.get("hybrid_override_pattern"), list | str
    ):
        return sum(kind in ("moe", "E") for kind in kinds[:layers]) or layers
    dense_layers = first_positive_int(text_config, "first_k_dense_replace") or 0
    step = first_positive_int(text_config, "moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step") or 1
    return max(layers - dense_layers, 0) // step
