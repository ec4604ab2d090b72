"""Run everything that uses a GPU, compare it with the CPU, and print the table for the docs.

It runs from a checkout, with nothing installed but its dependencies, and needs no network.
Exit status: 0 passed, 1 failed, 2 usage error, 3 could not check.
"""

import argparse
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = (
    "pydantic",
    "jsonschema",
    "numpy",
    "safetensors",
    "gguf",
    "transformers",
    "accelerate",
    "pytest",
    "hypothesis",
)


def obstacle(device: str) -> str | None:
    try:
        import torch
    except (ImportError, OSError) as error:
        return f"{sys.executable} cannot import torch ({error}). Use a Python that has torch with CUDA."
    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        found = f"torch {torch.__version__} in {sys.executable} sees no GPU {device}"
        return f"{found}. Use a machine and a torch with CUDA, or rehearse with --device cpu (make: DEVICE=cpu)."
    if missing := [name for name in NEEDED if not find_spec(name)]:
        return f"{sys.executable} lacks packages. Install them: pip install {' '.join(missing)}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal; default: cuda")
    device = parser.parse_args().device
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]?))?", device):
        parser.error(f"there is no device {device!r}; use cuda, cuda:N or cpu")
    if reason := obstacle(device):
        print(f"Nothing was checked: {reason}", file=sys.stderr)
        return 3
    paths = [str(ROOT / "src"), str(ROOT / "tests")]
    sys.path[1:1] = paths
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join([*paths, *inherited]), HF_HUB_OFFLINE="1")

    from gpu_jobs import run_all

    return run_all(ROOT, device)


if __name__ == "__main__":
    sys.exit(main())
