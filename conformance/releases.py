"""Make any known release of SGLang or vLLM importable in the conformance environment, without installing it.

`python -m conformance.releases` prints the pip requirements for the newest releases. The Makefile runs that in an empty
environment, so this module may import only modules that need no third-party package.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from conformance import ROOT
from derive.features import transformers_generation
from derive.wheels import CACHE, source_of

RELEASES_FILE = ROOT / "src/eagle3_spec/facts/releases.json"
_KNOWN_VERSIONS = {engine: json.loads(RELEASES_FILE.read_text())[engine]["known"] for engine in ("sglang", "vllm")}
_INSTALL_LOCK = threading.Lock()
_TRANSFORMERS_4 = "4.57.1"


def is_older(engine: str, version: str | None) -> bool:
    """Return whether this is a release of SGLang or vLLM before the newest. Only the newest one is installed."""
    return version in _KNOWN_VERSIONS.get(engine, [])[:-1]


def python_path(engine: str, version: str | None) -> str:
    """Return the PYTHONPATH under which a subprocess imports this release of the engine, and our own packages."""
    folders = []
    if is_older(engine, version):
        source = source_of(engine, version)
        folders.append(source)
        needed = _required_transformers(source)
        if needed and f"transformers=={needed}" not in (ROOT / "conformance/requirements.txt").read_text().split():
            with _INSTALL_LOCK:  # two releases that run at the same time may need the same transformers
                folders.append(_install_transformers(needed))
    folders += [ROOT, ROOT / "src", os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def _required_transformers(source: Path) -> str | None:
    """Return the version of transformers that a release needs, or None if any recent version works."""
    metadata = next(source.glob("*/METADATA")).read_text()
    if pinned := re.search(r"^Requires-Dist: transformers==(\S+)", metadata, re.MULTILINE):
        return pinned[1]
    return _TRANSFORMERS_4 if transformers_generation(source) == 4 else None


def _install_transformers(version: str) -> Path:
    """Return a cached folder with this version of transformers, and a compatible huggingface_hub and tokenizers."""
    folder = CACHE / f"installed-transformers-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            hub = "huggingface_hub==0.36.0" if version.startswith("4.") else "huggingface_hub==1.5.0"
            packages = [f"transformers=={version}", hub, "tokenizers==0.22.2"]
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={scratch}/packages"]
            subprocess.run([*pip, *packages], check=True)
            Path(scratch, "packages").rename(folder)
    return folder


if __name__ == "__main__":
    print(*(f"{engine}=={versions[-1]}" for engine, versions in _KNOWN_VERSIONS.items()))
