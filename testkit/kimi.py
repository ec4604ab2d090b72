"""The configs of the published Kimi-K2 draft and of two Kimi targets."""

import json
import os

import torch

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.io.containers.safetensors import header_bytes
from eagle3_spec.spec.tensors.table import usual_tensors
from testkit.drafts import IDS

KIMI = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "head_dim": 128,
    "vocab_size": 163840,
    "draft_vocab_size": 32000,
    "rope_theta": 50000.0,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
    "eagle_config": {IDS: [2, 30, 58], "use_aux_hidden_state": True},
}
# Kimi-K2, the draft's target.
KIMI_TARGET = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
# Kimi-K2.5, a multimodal target.
KIMI_K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "auto_map": {"AutoConfig": "configuration_kimi_k25.KimiK25Config"},
    "vision_config": {"hidden_size": 1152},
    "text_config": {
        "model_type": "kimi_k2",
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "first_k_dense_replace": 1,
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int"}}},
            "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
        },
        "vocab_size": 163840,
        "max_position_embeddings": 262144,
        "rope_theta": 50000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 64.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "dtype": "bfloat16",
        "rms_norm_eps": 1e-05,
        "bos_token_id": 163584,
        "eos_token_id": 163585,
    },
}


def write_sparse_kimi(folder, config=KIMI):
    """Write the full-size draft as a sparse file. Its weights take no space, and depth structure never reads them."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header_bytes(usual_tensors(EAGLE3.parse(KIMI)), {}))
        file.seek(2 * 1_190_948_864, os.SEEK_CUR)  # skip the bfloat16 weights
        file.write(torch.ones(32_000, dtype=torch.int64).numpy().tobytes())  # d2t selects the tokens 1 to 32,000
        file.write(b"\0" + b"\1" * 32_000 + bytes(131_839))  # t2d marks the same tokens
