"""Build the files that the benchmarks run on.

Each function in BUILDERS writes one input to the path that it is given, inside the benchmarks' scratch folder.
torch and the other large packages are imported inside the functions, because they run in a separate process and the
process that starts the timed commands must stay small: a child's peak memory starts at its parent's.
"""

import json
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.text_inputs import LONG_SEQUENCE, chat_log, long_sequence
from testkit import ROOT

CLI = [sys.executable, "-m", "eagle3_spec"]
WEIGHTS = "model.safetensors"
FULL_SIZE = ["--profile", "kimi-k2-instruct"]
"""The arguments with which `synth` writes the full-size draft, which has 2.4 GB."""
TENTH_SIZE = {"hidden_size": 1920, "intermediate_size": 5248, "num_attention_heads": 10, "num_key_value_heads": 10}
TRAINED_DRAFT = Path(os.environ.get("EAGLE3_SPEC_TEST_DATA", "absent"), "golden", "smollm2-draft").resolve()
TRAINED_DRAFT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build(path: Path) -> None:
    """Write the input that has this path's name, unless it exists already."""
    if not path.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(BUILDERS[path.name], path).result()


def synth(path: Path, arguments: list) -> None:
    subprocess.run([*CLI, "synth", path, *arguments], stdout=subprocess.DEVNULL, check=True)


def _input(name: str, next_to: Path) -> Path:
    """Return another input that this one is made from."""
    build(path := next_to.with_name(name))
    return path


def _read_config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def _read_tensors(folder: Path) -> dict:
    from safetensors.torch import load_file

    return load_file(folder / WEIGHTS)


def _write_checkpoint(folder: Path, config: dict, tensors: dict) -> None:
    from safetensors.torch import save_file

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)


def training_state(path: Path) -> None:
    """Write the full-size draft as a SpecForge run. The optimiser's 14 GB are holes in the file, and take no space."""
    import torch

    from eagle3_spec.io.containers.torchzip import read_torch_file
    from eagle3_spec.io.sources.local import LocalSource
    from testkit.training_states import state_of

    export = _input("draft", path)
    tensors = _read_tensors(export)
    (step := path / "run-step10").mkdir(parents=True)
    config = shutil.copy(export / "config.json", path)
    with torch.serialization.skip_data():
        torch.save(state_of(tensors, Path(config)), step / "training_state.pt")
    with (step / "training_state.pt").open("r+b") as file:
        for stored in read_torch_file(LocalSource(step), "training_state.pt").tensors:
            file.seek(stored.offset)
            file.write(tensors[stored.name].view(torch.uint8).numpy())


def tenth_size_draft(path: Path) -> None:
    config_file = path.with_suffix(".json")
    config_file.write_text(json.dumps(_read_config(_input("draft", path)) | TENTH_SIZE))
    synth(path, ["--config", config_file])


def draft_with_many_tensors(path: Path, total: int) -> None:
    """Write a tiny draft, and add tiny extra tensors until it has this many."""
    tiny = _input("tiny", path)
    tensors = _read_tensors(tiny)
    extra = tensors["norm.weight"][:2]
    tensors |= {f"verifier_model.{index}.weight": extra.clone() for index in range(total - len(tensors))}
    _write_checkpoint(path, _read_config(tiny), tensors)


def draft_to_fix(path: Path) -> None:
    """Copy the draft without head_dim, and with tensor names that SGLang 0.5.4 rejects. `fix` must rewrite it all."""
    shutil.copytree(_input("draft", path), path)
    with (path / WEIGHTS).open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        file.seek(8)
        file.write(header.replace(b"midlayer", b"layers.0"))
    config = _read_config(path)
    del config["head_dim"]
    (path / "config.json").write_text(json.dumps(config))


def draft_that_looks_trained(path: Path) -> None:
    """Copy the draft with rows of unequal length in lm_head and fc. Otherwise lm_head would not be checked."""
    import torch

    draft = _input("draft", path)
    tensors = _read_tensors(draft)
    for name in ("lm_head.weight", "fc.weight"):
        tensors[name] = tensors[name] * (0.5 + torch.rand(len(tensors[name]), 1)).bfloat16()
    _write_checkpoint(path, _read_config(draft), tensors)


def matching_target(path: Path) -> None:
    """Write a Kimi-K2 target whose only tensor is an lm_head that matches the draft's."""
    from testkit.kimi import KIMI_TARGET

    tensors = _read_tensors(_input("looks-trained", path))
    draft_head = tensors["lm_head.weight"]
    head = draft_head.new_zeros(len(tensors["t2d"]), draft_head.shape[1])
    head[tensors["t2d"]] = draft_head
    config = KIMI_TARGET | {"vocab_size": head.shape[0], "hidden_size": head.shape[1]}
    _write_checkpoint(path, config, {"lm_head.weight": head})


def nvfp4_draft(path: Path) -> None:
    """Write the draft in NVFP4. The values are random bytes, which take as long to check as real ones."""
    import torch

    draft = _input("draft", path)
    tensors = _read_tensors(draft)
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 2]:
        rows, columns = tensors[name].shape
        scales = torch.randint(100, 120, (rows, columns // 16), dtype=torch.uint8)
        tensors[name] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        tensors[f"{name}_scale"] = scales.view(torch.float8_e4m3fn)
        tensors[f"{name}_scale_2"] = torch.tensor(1e-4)
    quantisation = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    _write_checkpoint(path, _read_config(draft) | {"quantization_config": quantisation}, tensors)


def gguf_draft(path: Path) -> None:
    """Write the draft as a GGUF of the type in the file's name. Quantised blocks are random, with plausible scales."""
    import gguf
    import numpy as np
    import torch

    from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
    from eagle3_spec.spec.config.gguf import KEYS

    draft = _input("draft", path)
    config = {"rms_norm_eps": 1e-6} | _read_config(draft)  # llama.cpp's converter writes this default
    config |= {"target_hidden_size": config["hidden_size"], "rope_theta": float(config["rope_theta"])}
    writer = gguf.GGUFWriter(path, "eagle3")
    for key in KEYS.keys() & config.keys():
        add = writer.add_uint32 if isinstance(config[key], int) else writer.add_float32
        add(f"eagle3.{KEYS[key]}", config[key])
    writer.add_array("eagle3.target_layers", [2, 30, 58])
    writer.add_value_length(config["head_dim"])
    tokens = [f"token {index}" for index in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_merges(tokens)

    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in _read_tensors(draft).items()}
    gguf_names = {name: gguf_name for gguf_name, name in EAGLE3.gguf.tensor_names.items()}
    gguf_type = gguf.GGMLQuantizationType[path.stem]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf_type]
    for name, tensor in tensors.items():
        if name == "d2t":  # a GGUF stores target ids, not offsets
            writer.add_tensor(name, (tensor + torch.arange(len(tensor))).numpy())
        elif tensor.dim() == 2:
            raw = tensor.view(torch.uint8).flatten()[: tensor.numel() // block_values * block_bytes].numpy().copy()
            if path.stem != "BF16":
                raw.view(np.float16).reshape(-1, block_bytes // 2)[:, :2] = 1e-4  # a block starts with its scales
            writer.add_tensor(gguf_names[name], raw.reshape(len(tensor), -1), raw_dtype=gguf_type)
        elif name != "t2d":
            writer.add_tensor(gguf_names[name], tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def trained_draft(path: Path) -> None:
    """Link to the trained draft, and download its target now so that the download is not timed."""
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(TRAINED_DRAFT_TARGET)
    path.symlink_to(TRAINED_DRAFT)


# Inputs that exceed one of the limits on untrusted files

_SMALL_CONFIG = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
_SMALL_CONFIG |= {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_attention_heads": 1}


def _config(folder: Path, text: str) -> None:
    (folder / "config.json").write_text(text)


def _index(folder: Path, tensors: int, padding: int = 0) -> None:
    weight_map = dict.fromkeys(map(str, range(tensors)), "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}) + " " * padding)


def _header(folder: Path, tensors: int, padding: int = 0) -> None:
    entry = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps(dict.fromkeys(map(str, range(tensors)), entry)).encode() + b" " * padding
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)


def _gguf_strings(folder: Path, count: int, length: int = 0) -> None:
    """Write a GGUF whose only metadata is a list of strings."""
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<IIQ", 9, 8, count)
    (folder / "draft.gguf").write_bytes(start + (struct.pack("<Q", length) + bytes(length)) * count)


def _large_pickle(folder: Path) -> None:
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", bytes(16_000_001))


def _many_pickled_tensors(folder: Path) -> None:
    import torch

    torch.save({str(index): value for index, value in enumerate(torch.zeros(100_001))}, folder / "pytorch_model.bin")


OVERSIZED = {
    "config over 16 MB": lambda folder: _config(folder, json.dumps(_SMALL_CONFIG) + " " * 16_000_000),
    "config nested 8,000,000 deep": lambda folder: _config(folder, "[" * 8_000_000),
    "config of 5,000,000 values": lambda folder: _config(folder, '{"a":[' + "{}," * 5_000_000 + "1]}"),
    "257 layers": lambda folder: _config(folder, json.dumps(_SMALL_CONFIG | {"num_hidden_layers": 257})),
    "index over 64 MB": partial(_index, tensors=1, padding=64_000_000),
    "index of 2,000,000 tensors": partial(_index, tensors=2_000_000),
    "header over 100 MB": partial(_header, tensors=0, padding=100_000_000),
    "header of 100,001 tensors": partial(_header, tensors=100_001),
    "header of 1,400,000 tensors": partial(_header, tensors=1_400_000),
    "GGUF of 12,000,000 strings": partial(_gguf_strings, count=12_000_000),
    "GGUF header over 100 MB": partial(_gguf_strings, count=2_000_000, length=44),
    "pickle over 16 MB": _large_pickle,
    "pickle of 100,001 tensors": _many_pickled_tensors,
}


def ten_checkpoints(path: Path) -> None:
    """Write a run folder in which each checkpoint is the trained draft with a different amount of noise."""
    import torch

    trained = _input("trained", path)
    tensors = _read_tensors(trained)
    torch.manual_seed(0)
    path.mkdir()
    for epoch in range(10):
        weight = tensors["fc.weight"]
        noisy = weight + torch.randn_like(weight) * weight.std() * (9 - epoch) / 20
        _write_checkpoint(path / f"epoch_{epoch}", _read_config(trained), tensors | {"fc.weight": noisy})


def block_draft(path: Path) -> None:
    """Write a DFlash draft of the usual size for Qwen3-8B, which has 2.1 GB."""
    from testkit.block_drafts import BlockDraft

    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 5, "vocab_size": 151936}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "block_size": 16}
    sizes |= {"layer_types": ["full_attention"] * 5, "num_target_layers": 36}
    config = BlockDraft.of("specforge-dflash").edited(sizes | {"dflash_config.target_layer_ids": [1, 9, 17, 25, 33]})
    path.with_suffix(".json").write_text(json.dumps(config.config))
    synth(path, ["--config", path.with_suffix(".json")])


def kimi_config(path: Path) -> None:
    from testkit.kimi import KIMI_K25

    path.write_text(json.dumps(KIMI_K25))


def oversized_draft(path: Path) -> None:
    path.mkdir()
    _config(path, json.dumps(_SMALL_CONFIG))
    OVERSIZED[path.name](path)


BUILDERS = {
    "draft": partial(synth, arguments=FULL_SIZE),
    "other-weights": partial(synth, arguments=[*FULL_SIZE, "--seed", "1"]),
    "block-draft": block_draft,
    "training-state": training_state,
    "tenth-size": tenth_size_draft,
    "tiny": partial(synth, arguments=["--config", ROOT / "tests/data/golden/specforge-gqa/config.json"]),
    "10,000 tensors": partial(draft_with_many_tensors, total=10_000),
    "100,000 tensors": partial(draft_with_many_tensors, total=100_000),
    "to-fix": draft_to_fix,
    "looks-trained": draft_that_looks_trained,
    "target": matching_target,
    "nvfp4": nvfp4_draft,
    **dict.fromkeys(("BF16.gguf", "Q8_0.gguf", "Q4_K.gguf"), gguf_draft),
    "trained": trained_draft,
    "ten checkpoints": ten_checkpoints,
    "long-answer.jsonl": partial(long_sequence, target=TRAINED_DRAFT_TARGET, prompt_length=16),
    "long-prompt.jsonl": partial(long_sequence, target=TRAINED_DRAFT_TARGET, prompt_length=LONG_SEQUENCE - 80),
    "100-mb.jsonl": partial(chat_log, megabytes=100),
    "1000-mb.jsonl": partial(chat_log, megabytes=1000),
    "kimi-k2.5.json": kimi_config,
    **dict.fromkeys(OVERSIZED, oversized_draft),
}
