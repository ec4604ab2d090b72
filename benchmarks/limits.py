"""How quickly input just past each limit is refused."""

import json
import multiprocessing
import struct
import zipfile
from pathlib import Path

from measure import CLI, against, compare, table

CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    **dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 64),
    **dict.fromkeys(("num_attention_heads", "num_hidden_layers"), 1),
}
ENTRY = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}


def safetensors_file(folder: Path, header: bytes) -> None:
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


def many_tensors(folder: Path, number: int) -> None:
    safetensors_file(folder, json.dumps({str(index): ENTRY for index in range(number)}).encode())


def large_pickle(folder: Path) -> None:
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", bytes(16_000_001))


def many_pickled_tensors(folder: Path) -> None:
    import torch

    torch.save(dict(zip(map(str, range(100_001)), torch.zeros(100_001), strict=True)), folder / "pytorch_model.bin")


def index(folder: Path, number: int, padding: int = 0) -> None:
    weight_map = dict.fromkeys(map(str, range(number)), "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}) + " " * padding)


def gguf_strings(folder: Path, number: int, length: int = 0) -> None:
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<IIQ", 9, 8, number)
    (folder / "draft.gguf").write_bytes(start + (struct.pack("<Q", length) + bytes(length)) * number)


CASES = {
    "config over 16 MB": lambda f: (f / "config.json").write_text(json.dumps(CONFIG) + " " * 16_000_000),
    "config nested 8,000,000 deep": lambda f: (f / "config.json").write_text("[" * 8_000_000),
    "config of 5,000,000 values": lambda f: (f / "config.json").write_text('{"a":[' + "{}," * 5_000_000 + "1]}"),
    "257 layers": lambda f: (f / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 257})),
    "index over 64 MB": lambda f: index(f, 1, 64_000_000),
    "index of 2,000,000 tensors": lambda f: index(f, 2_000_000),
    "header over 100 MB": lambda f: safetensors_file(f, b"{}" + b" " * 100_000_000),
    "header of 100,001 tensors": lambda f: many_tensors(f, 100_001),
    "header of 1,400,000 tensors": lambda f: many_tensors(f, 1_400_000),
    "GGUF of 12,000,000 strings": lambda f: gguf_strings(f, 12_000_000),
    "GGUF header over 100 MB": lambda f: gguf_strings(f, 2_000_000, 44),
    "pickle over 16 MB": large_pickle,
    "pickle of 100,001 tensors": many_pickled_tensors,
}


def write(name: str, folder: Path) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    CASES[name](folder)


def main(scratch: Path) -> None:
    folders = {name: scratch / f"limit-{number}" for number, name in enumerate(CASES)}
    # In another process, since a child's peak memory starts at that of its parent.
    with multiprocessing.Pool(1) as pool:
        pool.starmap(write, folders.items())
    costs = compare({name: [*CLI, "validate", folder] for name, folder in folders.items()}, rounds=3, status=1)
    rows = [
        [name, against(cost.seconds, 2, "s"), against(cost.mebibytes, 300, "MiB", 0)] for name, cost in costs.items()
    ]
    table(["Input", "Refused in", "Peak memory"], rows)
