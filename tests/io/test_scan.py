"""Compare the bitwise scan with torch's results for each float dtype."""

import pytest
import torch
from safetensors.torch import save_file

from eagle3_spec.io import arrays, scan
from eagle3_spec.io.sources import local
from eagle3_spec.io.sources.base import no_progress
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.weights import read_weights

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
EDGES = [0.0, 65504.0, 65519.0, -65520.0, 1e30, torch.inf, -torch.inf, torch.nan, -torch.nan]


def samples(dtype):
    if dtype.itemsize > 2:
        return torch.tensor([1.0] * 500 + EDGES, dtype=dtype)
    every_pattern = torch.randperm(256**dtype.itemsize, generator=torch.Generator().manual_seed(0))
    return every_pattern.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", [*FP8, torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_scan_agrees_with_torch(tmp_path, monkeypatch, dtype, transposed):
    for module in (arrays, local):
        monkeypatch.setattr(module, "CHUNK_BYTES", 64)
    monkeypatch.setattr(scan, "_TASK_BYTES", 192)
    values = samples(dtype)
    if transposed:
        values = values[len(values) % 4 :].view(4, -1).T
        torch.save({"x": values}, tmp_path / "pytorch_model.bin")
    else:
        save_file({"x": values}, tmp_path / "model.safetensors")
    source = LocalSource(tmp_path)
    as_float64 = values.double().flatten()
    result = scan.scan_tensors(source, list(read_weights(source).tensors.values()), no_progress)["x"]
    overflows = as_float64.isfinite() & as_float64.float().half().isinf()
    for tally, mask in (
        (result.nan, as_float64.isnan()),
        (result.infinite, as_float64.isinf()),
        (result.large, overflows),
    ):
        assert (tally.count, tally.first) == (mask.sum(), next(iter(mask.nonzero().flatten().tolist()), None))
    assert not result.all_zero


@pytest.mark.parametrize("dtype", [*FP8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("value", [2**-9, -0.75, 224.0])
def test_peak_is_the_largest_magnitude(tmp_path, dtype, value):
    save_file({"x": torch.tensor([0.0, value]).to(dtype)}, tmp_path / "model.safetensors")
    source = LocalSource(tmp_path)
    assert scan.scan_tensors(source, list(read_weights(source).tensors.values()), no_progress)["x"].peak == abs(value)
