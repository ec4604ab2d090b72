"""Print the statistics that the value rules compute for safetensors files. The docs quote these figures.

python -m scripts.weight_statistics FILE ...
"""

import sys
from pathlib import Path

from eagle3_spec.io.samples import sample_of
from eagle3_spec.io.scan import scan_tensors
from eagle3_spec.io.sources.base import no_progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.weights import read_contents
from eagle3_spec.io.zeros import find_zeros
from eagle3_spec.spec.tensors.stored import FLOATS


def describe(path):
    source = LocalSource(path.parent)
    tensors = read_contents(source, path.name).tensors
    matrices = [
        tensor for tensor in tensors if tensor.dtype in FLOATS and len(tensor.shape) == 2 and min(tensor.shape) >= 128
    ]
    scans = scan_tensors(source, matrices, no_progress)
    samples = {tensor.name: sample_of(source, tensor) for tensor in matrices}
    with_zeros = [tensor.name for tensor in matrices if find_zeros(source, tensor, scans[tensor.name])]
    scores = sorted(
        (round(sample.training_score, 1), name) for name, sample in samples.items() if sample.training_score is not None
    )
    rms = [sample.rms for sample in samples.values()]
    print(f"{path}: {len(scores)} matrices scored, root mean square from {min(rms):.2g} to {max(rms):.2g}")
    print(f"  highest evenness (mean magnitude / RMS): {max(sample.evenness for sample in samples.values()):.2f}")
    print(f"  lowest training scores: {scores[:2]}, median: {scores[len(scores) // 2][0]}")
    print(f"  matrices with zeroed rows, columns or runs: {with_zeros}")


if __name__ == "__main__":
    for name in sys.argv[1:] or sys.exit(__doc__):
        describe(Path(name))
