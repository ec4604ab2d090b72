"""Print what the value rules measure in safetensors files, for the figures of docs/weights.md."""

import sys
from pathlib import Path

from eagle3_spec.io.samples import sample_of
from eagle3_spec.io.scan import scan_tensors
from eagle3_spec.io.sources.base import no_progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.weights import read_contents
from eagle3_spec.io.zeros import Zeros, find_zeros
from eagle3_spec.spec.tensors.stored import FLOATS


def describe(path):
    source = LocalSource(path.parent)
    tensors = read_contents(source, path.name).tensors
    matrices = [item for item in tensors if item.dtype in FLOATS and len(item.shape) == 2 and min(item.shape) >= 128]
    scans = scan_tensors(source, matrices, no_progress)
    samples = {item.name: sample_of(source, item) for item in matrices}
    damaged = [item.name for item in matrices if find_zeros(source, item, scans[item.name]) != Zeros([], [], [])]
    judged = {name: sample.training_score for name, sample in samples.items() if sample.structure is not None}
    scores = sorted((round(score, 1), name) for name, score in judged.items())
    sizes = [sample.rms for sample in samples.values()]
    print(f"{path}: {len(scores)} matrices judged, root mean square {min(sizes):.2g} to {max(sizes):.2g}")
    print(f"  highest evenness: {max(sample.evenness for sample in samples.values()):.2f}")
    print(f"  lowest scores: {scores[:2]}, median {scores[len(scores) // 2][0]}; with zeros: {damaged}")


if __name__ == "__main__":
    for name in sys.argv[1:] or sys.exit("Give the paths of safetensors files."):
        describe(Path(name))
