"""Small drafts, targets and a mock Hub, which the tests, the conformance runs and the benchmarks share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
