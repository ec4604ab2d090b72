"""Depth values on the full-size draft as a GGUF and in NVFP4, against the same in bfloat16."""

import json
import sys
from pathlib import Path

from depths import full_size_draft
from measure import CLI, against, compare, run_once, table

GGUF_TYPES = ("BF16", "Q8_0", "Q4_K")
_NAMES = {"midlayer": "blk.0", "lm_head": "output", "input_layernorm": "attn_norm", "hidden_norm": "attn_norm_2"}
_NAMES |= {"post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"}
_NAMES |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
_NAMES |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


def write_gguf(tensors: dict, config: dict, kind: str, path: Path) -> None:
    """The blocks are random bytes with a plausible scale, which cost the same to check as real ones."""
    import gguf
    import numpy as np
    import torch

    from eagle3_spec.spec.config.gguf import KEYS

    KEYS = KEYS | {"eagle3.target_layers": "target_layers"}

    writer, quantised = gguf.GGUFWriter(path, "eagle3"), gguf.GGMLQuantizationType[kind]
    config = config | {"target_hidden_size": config["hidden_size"], "eagle3.target_layers": [2, 30, 58]}
    config.setdefault("rms_norm_eps", 1e-6)  # the converter writes the default
    for key in KEYS.keys() & config.keys():
        value, types = float(config[key]) if key == "rope_theta" else config[key], gguf.GGUFValueType
        writer.add_key_value(
            f"eagle3.{KEYS[key]}", value, types.UINT32 if type(value) is int else types.get_type(value)
        )
    writer.add_value_length(config["head_dim"]), writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"token {index}" for index in range(config["vocab_size"])])
    writer.add_token_merges([f"token {index}" for index in range(config["vocab_size"])])
    writer.add_tensor("d2t", (tensors["d2t"] + torch.arange(len(tensors["d2t"]))).numpy())
    for name, tensor in ((name, tensor) for name, tensor in tensors.items() if name.endswith(".weight")):
        for ours, theirs in _NAMES.items() if name != "norm.weight" else [("norm", "output_norm")]:
            name = name.replace(ours, theirs)
        if tensor.dim() == 1:
            writer.add_tensor(name, tensor.float().numpy())
            continue
        values, size = gguf.GGML_QUANT_SIZES[quantised]
        raw = tensor.view(torch.uint8).flatten()[: tensor.numel() // values * size].numpy().copy()
        if kind != "BF16":
            raw.view(np.float16).reshape(-1, size // 2)[:, :2] = 1e-4
        writer.add_tensor(name, raw.reshape(len(tensor), -1), raw_dtype=quantised)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()


def write_nvfp4(tensors: dict, config: dict, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    packed = dict(tensors)
    for name, (rows, columns) in ((name, tensor.shape) for name, tensor in tensors.items() if tensor.dim() == 2):
        packed[name] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        packed[f"{name}_scale"] = torch.randint(100, 120, (rows, columns // 16), dtype=torch.uint8).view(
            torch.float8_e4m3fn
        )
        packed[f"{name}_scale_2"] = torch.tensor(1e-4)
    folder.mkdir()
    save_file(packed, folder / "model.safetensors")
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def write_all(draft: Path) -> None:
    from safetensors.torch import load_file

    tensors, config = load_file(draft / "model.safetensors"), json.loads((draft / "config.json").read_text())
    write_nvfp4(tensors, config, draft.with_name("nvfp4"))
    for kind in GGUF_TYPES:
        write_gguf(tensors, config, kind, draft.with_name(f"{kind}.gguf"))


def main(scratch: Path) -> None:
    run_once([sys.executable, __file__, draft := full_size_draft(scratch)])  # apart, so that this process stays small
    sources = {"safetensors, bfloat16": draft, "safetensors, NVFP4": scratch / "nvfp4"}
    sources |= {f"GGUF, {kind}": scratch / f"{kind}.gguf" for kind in GGUF_TYPES}
    costs = compare({label: [*CLI, "validate", source, "--ignore", "untrained"] for label, source in sources.items()})
    plain, rows = costs["safetensors, bfloat16"].seconds, []
    for label, cost in costs.items():
        ratio, memory = against(cost.seconds / plain, 1.5, "×"), against(cost.mebibytes, 150, "MiB", 0)
        rows.append([label, f"{cost.seconds:.2f} s", ratio, memory])
    table(["Depth `values` on", "Wall time", "Ratio", "Peak memory"], rows)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
