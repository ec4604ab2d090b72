"""Make any known release of SGLang or vLLM importable in the conformance environment, without installing it.

Run as a script, it prints the pip requirements for the newest releases.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "derive"))

from features import transformers_generation
from wheels import CACHE, source_of

KNOWN = {
    engine: versions["known"]
    for engine, versions in json.loads((ROOT / "src/eagle3_spec/facts/releases.json").read_text()).items()
    if engine in ("sglang", "vllm")
}
_TRANSFORMERS_4 = "4.57.1"


def _transformers_for(source: Path) -> str | None:
    """The version of transformers that a release needs, or None if any recent one will do."""
    metadata = next(source.glob("*/METADATA")).read_text()
    if pinned := re.search(r"^Requires-Dist: transformers==(\S+)", metadata, re.MULTILINE):
        return pinned[1]
    return _TRANSFORMERS_4 if transformers_generation(source) == 4 else None


def _installed_transformers(version: str) -> Path:
    """A folder with that version of transformers, and compatible versions of huggingface_hub and tokenizers."""
    folder = CACHE / f"installed-transformers-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            hub = "huggingface_hub==0.36.0" if version.startswith("4.") else "huggingface_hub==1.5.0"
            packages = [f"transformers=={version}", hub, "tokenizers==0.22.2"]
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={scratch}/packages"]
            subprocess.run([*pip, *packages], check=True)
            Path(scratch, "packages").rename(folder)
    return folder


def python_path(engine: str, version: str) -> str:
    """The value of PYTHONPATH under which `import vllm` or `import sglang` gives this release."""
    if version == KNOWN[engine][-1]:  # it is installed
        return os.environ.get("PYTHONPATH", "")
    folders = [source_of(engine, version)]
    needed = _transformers_for(folders[0])
    if needed and f"transformers=={needed}" not in (ROOT / "conformance/requirements.txt").read_text().split():
        folders.append(_installed_transformers(needed))
    return os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])


if __name__ == "__main__":
    print(*(f"{engine}=={versions[-1]}" for engine, versions in KNOWN.items()))
