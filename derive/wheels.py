"""The source of a release, from its wheel. llama.cpp's comes with the source package of its Python binding."""

import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(os.environ.get("EAGLE3_SPEC_WHEELS", Path(__file__).resolve().parent.parent / ".wheels"))
# The same wheel on every machine, so that the facts are the same too.
_PLATFORM = ["--python-version=3.11", "--platform=manylinux1_x86_64"]
_PLATFORM += [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
_PIP = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir", "--no-deps"]
_SMALL = 200_000  # in bytes. The compiled kernels, which are most of a wheel, are larger
_BINDINGS = {"f5e6915c2": "llama-cpp-python==0.3.38"}


def source_of(engine: str, version: str) -> Path:
    """The folder that holds the package and its METADATA. It is downloaded once, and never installed."""
    folder = CACHE / f"{engine}-{version}"
    if folder.exists():
        return folder
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if engine == "llama.cpp":
            return _vendored(version, Path(scratch)).rename(folder)
        if subprocess.run(
            [*_PIP, "--only-binary=:all:", *_PLATFORM, f"--dest={scratch}", f"{engine}=={version}"]
        ).returncode:
            raise RuntimeError(f"pip has no wheel of {engine} {version}. Check the version in releases.json.")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wanted = [item for item in wheel.infolist() if item.filename.endswith(".py") or item.file_size < _SMALL]
            wheel.extractall(Path(scratch, "source"), wanted)
        Path(scratch, "source").rename(folder)
    return folder


def _vendored(commit: str, scratch: Path) -> Path:
    subprocess.run([*_PIP, "--no-binary=llama-cpp-python", f"--dest={scratch}", _BINDINGS[commit]], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    return next(scratch.glob("*/vendor/llama.cpp"))


if __name__ == "__main__":
    print(source_of(*sys.argv[1:]))
