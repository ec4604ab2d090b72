"""Run the benchmarks that are named, or all of them, and print the tables of docs/performance.md."""

import importlib
import sys
import tempfile
from pathlib import Path

BENCHMARKS = ("depths", "heads", "packed", "scaling", "limits", "fixing", "training", "probing")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {min(unknown)}. Known: {', '.join(BENCHMARKS)}.")
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-bench-") as scratch:
        for name in sys.argv[1:] or BENCHMARKS:
            importlib.import_module(name).main(Path(scratch))
