"""Write test drafts as GGUF files, in the same way as llama.cpp's converter."""

import gguf
import torch

NAMES = {"lm_head": "output", "embed_tokens": "token_embd", "norm": "output_norm", "input_norm": "enc.output_norm"}
LAYER = {"input_layernorm": "attn_norm", "hidden_norm": "attn_norm_2", "post_attention_layernorm": "ffn_norm"}
LAYER |= {"self_attn.o_proj": "attn_output", **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"}}
LAYER |= {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}
NAMES |= {f"midlayer.{standard_name}": f"blk.0.{gguf_name}" for standard_name, gguf_name in LAYER.items()}
METADATA = {
    **{"embedding_length": 64, "feed_forward_length": 96, "block_count": 1, "context_length": 8192, "vocab_size": 256},
    **{"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 16, "rope.freq_base": 1e6},
    **{"attention.layer_norm_rms_epsilon": 1e-5, "target_hidden_size": 64, "target_layers": [2, 6, 9]},
}


def converted(draft):
    """Return the draft's tensors with GGUF's names, llama.cpp's order of the q and k rows, and absolute ids in d2t."""
    tensors = {"d2t": draft.tensors["d2t"] + torch.arange(len(draft.tensors["d2t"]))}
    for name, tensor in ((name, tensor) for name, tensor in draft.tensors.items() if name.endswith(".weight")):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.view(-1, 2, 8, 128).transpose(1, 2).reshape(tensor.shape)
        module = name.removesuffix(".weight")
        tensors[f"{NAMES.get(module, module)}.weight"] = tensor.float()
    return tensors


def _type_of(value):
    if value is None:
        return None
    is_size = type(value) is int and value >= 0
    return gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value)


def write_gguf(
    path, tensors, kind="Q8_0", architecture="eagle3", tokens=0, tokenizer=True, tokenizer_keys=None, **changes
):
    """Write a GGUF file, and return its path.

    `changes` overrides METADATA, and None removes a key. A tuple in `tokenizer_keys` is (type, item type, value).
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    quantised = gguf.GGMLQuantizationType[kind]
    for key, value in (METADATA | changes).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, _type_of(value))
    if tokenizer:
        writer.add_tokenizer_model("gpt2" if tokens else "none")
    if tokens:
        writer.add_token_list([f"token {index} " * 30 for index in range(tokens)])
        writer.add_token_merges(["t o"])
    for key, value in (tokenizer_keys or {}).items():
        value_type, item_type, data = value if isinstance(value, tuple) else (_type_of(value), None, value)
        writer.kv_data[0].pop(key, None)
        if data is not None:
            writer.add_key_value(key, data, value_type, item_type)
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), quantised), raw_dtype=quantised)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
