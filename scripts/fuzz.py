"""Fuzz one of the file parsers. libFuzzer writes each failing input to build/.

python -m scripts.fuzz header|pickle|json|gguf [libFuzzer options]
"""

import io
import json
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris
import safetensors

with atheris.instrument_imports(include=["eagle3_spec.io", "eagle3_spec.spec", "eagle3_spec.algorithms"]):
    from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
    from eagle3_spec.io.containers.gguf import read_gguf
    from eagle3_spec.io.containers.safetensors import read_safetensors
    from eagle3_spec.io.containers.torchzip import read_torch_file
    from eagle3_spec.io.faults import FileFault, UnsupportedFile
    from eagle3_spec.io.jsondoc import parse_json
    from eagle3_spec.io.sources.virtual import MemorySource
    from eagle3_spec.spec.paths import walk

ROOT = Path(__file__).resolve().parent.parent


def fuzz_header(data: bytes) -> None:
    """Check that we accept the same safetensors files as the library does."""
    header, _, payload = data.partition(b"\xff")
    # A random mutation rarely keeps the header's length correct, so also try the data with a correct length in front.
    for raw in (data, len(header).to_bytes(8, "little") + header + payload):
        we_accept = library_accepts = False
        with suppress(FileFault):
            faults = read_safetensors(MemorySource({"f": raw}), "f").faults
            we_accept = not any(fault.fatal for fault in faults)
        with suppress(safetensors.SafetensorError):
            library_accepts = safetensors.deserialize(raw) is not None
        assert we_accept == library_accepts


def fuzz_pickle(data: bytes) -> None:
    """Read the data as a torch.save file and as the pickle in a valid one. No tensor may reach past the end."""
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name, content in {"data.pkl": data, "data/0": bytes(64), "data/1": bytes(64)}.items():
            archive.writestr(f"a/{name}", content)
    for raw in (data, zipped.getvalue()):
        with suppress(FileFault, UnsupportedFile):
            for tensor in read_torch_file(MemorySource({"f": raw}), "f").tensors:
                assert tensor.offset + tensor.span <= len(raw)


def fuzz_json(data: bytes) -> None:
    """Check that every key has a line number, and that the json module accepts whatever we accept."""
    with suppress(FileFault):
        document = parse_json("f", data)
        lines = document.text.split("\n")
        for path, _ in walk(document.data):
            assert not path or lines[document.line(path) - 1].strip()
        if not any(fault.severity == "error" for fault in document.faults):
            json.loads(data.decode())


def fuzz_gguf(data: bytes) -> None:
    """Check that reading a GGUF and its config does not crash, and that no tensor reaches past the end."""
    # The padding gives the tensors that the header lists a chance to fit.
    for raw in (data, data + bytes(2**16)):
        with suppress(FileFault, UnsupportedFile):
            contents = read_gguf(MemorySource({"f": raw}), "f")
            EAGLE3.read_config(contents.config)
            is_whole_draft = contents.config["general.architecture"] == "eagle3" and not contents.faults
            assert not is_whole_draft or all(tensor.offset + tensor.nbytes <= len(raw) for tensor in contents.tensors)


def seeds(parser: str) -> list[bytes]:
    """Return the inputs that the fuzzer starts from."""
    if parser == "gguf":
        return [path.read_bytes()[:3000] for path in ROOT.glob("tests/data/gguf/*.gguf")]
    if parser == "json":
        configs = [path.read_bytes() for path in ROOT.glob("tests/data/golden/*/config.json")]
        return [*configs, b'\xef\xbb\xbf{"a": [1, {"b": 2,},], // c\n"a": /* d */ 3}', '{"a": 1}'.encode("utf-16")]
    import torch
    from safetensors.torch import save

    tensors = {"a": torch.ones(2, 3).bfloat16(), "b": torch.ones(4).to(torch.float8_e4m3fn)}
    if parser == "header":
        raw = save(tensors, {"k": "v"})
        return [raw, raw[8:-16] + b"\xff" + raw[-16:]]
    inputs = []
    for options in ({"pickle_protocol": 2}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}):
        file = io.BytesIO()
        torch.save(tensors | {"c": torch.nn.Parameter(tensors["a"].T)}, file, **options)
        inputs.append(file.getvalue())
        if "pickle_protocol" in options:
            inputs.append(zipfile.ZipFile(file).read("archive/data.pkl"))
    return inputs


if __name__ == "__main__":
    parser, *options = sys.argv[1:]
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(parser)):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-timeout=5", "-rss_limit_mb=1024", f"-artifact_prefix={ROOT}/build/{parser}-"]
        atheris.Setup([sys.argv[0], corpus, *limits, *options], globals()[f"fuzz_{parser}"])
        atheris.Fuzz()
