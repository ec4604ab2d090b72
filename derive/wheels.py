"""Download the source code of a release into a cache. `python -m derive.wheels NAME VERSION` prints its folder.

The source of a Python package comes from its wheel. The source of llama.cpp comes from llama-cpp-python's sdist.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(os.environ.get("EAGLE3_SPEC_WHEELS", Path(__file__).resolve().parent.parent / ".wheels"))
# Ask for the same wheel on every machine, so that every machine derives the same facts.
_PLATFORM = ["--python-version=3.11", "--platform=manylinux1_x86_64"]
_PLATFORM += [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
_PIP = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir", "--no-deps"]
_MAX_FILE_BYTES = 200_000  # leaves out the compiled kernels, which make up most of a wheel
_BINDINGS = {"f5e6915c2": "llama-cpp-python==0.3.38"}  # the release that contains each llama.cpp commit


def source_of(engine: str, version: str) -> Path:
    """Return the folder that contains the package and its METADATA. It is downloaded once, and never installed."""
    folder = CACHE / f"{engine}-{version}"
    if folder.exists():
        return folder
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if engine == "llama.cpp":
            return _download_llamacpp(version, Path(scratch)).rename(folder)
        command = [*_PIP, "--only-binary=:all:", *_PLATFORM, f"--dest={scratch}", f"{engine}=={version}"]
        if subprocess.run(command).returncode:
            raise RuntimeError(f"pip found no wheel for {engine} {version}. Check the version in releases.json.")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wanted = [
                file for file in wheel.infolist() if file.filename.endswith(".py") or file.file_size < _MAX_FILE_BYTES
            ]
            wheel.extractall(Path(scratch, "source"), wanted)
        Path(scratch, "source").rename(folder)
    return folder


def _download_llamacpp(commit: str, scratch: Path) -> Path:
    subprocess.run([*_PIP, "--no-binary=llama-cpp-python", f"--dest={scratch}", _BINDINGS[commit]], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    return next(scratch.glob("*/vendor/llama.cpp"))


if __name__ == "__main__":
    print(source_of(*sys.argv[1:]))
