"""A GPU gives the same results as the CPU for a draft of Kimi-K2's size. `make gpu-check` runs these tests."""

import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import CannotCheckError, validate_checkpoint
from eagle3_spec.commands.synth import synthesise
from eagle3_spec.io.sources.base import no_progress
from eagle3_spec.runtime import load_draft

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

PROFILE = "kimi-k2-instruct"
# bfloat16 has 8 bits of precision, and two devices add in different orders. A wrong computation differs by about 1.
MAX_LOGIT_ERROR = 0.05


@pytest.fixture(scope="module")
def kimi_draft(gpu):
    """A 2.4 GB draft with random weights. It is not in tmp_path, because pytest keeps that after the run."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "kimi")
        try:
            synthesise(folder, None, PROFILE, 0, no_progress)
        except CannotCheckError as error:
            pytest.skip(f"{error} Set TMPDIR to a folder with room for the draft.")
        yield folder


def assert_same_report(on_gpu, on_cpu):
    device_name = {"forward": {"device"}}
    assert on_gpu.ok, str(on_gpu)
    assert on_gpu.model_dump(exclude=device_name) == on_cpu.model_dump(exclude=device_name)


def logits_of_one_step(folder, device):
    model = load_draft(folder, device, dtype=None)
    generator = torch.Generator().manual_seed(0)
    sizes = (model.spec.hidden_size, model.spec.input_width)
    inputs = (torch.randn(1, 8, size, generator=generator).to(model.norm.weight) for size in sizes)
    return model(*inputs)[0].float().cpu()


def assert_close_logits(on_gpu, on_cpu):
    """Check the relative error in the L2 norm, and return it."""
    error = float((on_gpu - on_cpu).norm() / on_cpu.norm())
    assert error <= MAX_LOGIT_ERROR
    return error


def test_the_forward_check_gives_the_same_report(kimi_draft, run_on_both, record_property):
    def prepare(device):
        return partial(validate_checkpoint, kimi_draft, profile=PROFILE, depth="forward", device=device)

    on_gpu, on_cpu = run_on_both("Kimi-K2-sized draft, depth `forward`", prepare)
    assert_same_report(on_gpu, on_cpu)
    record_property("Result", f"the same report, {on_gpu.parameters.total:,} parameters")


def test_one_step_in_bfloat16_gives_close_logits(kimi_draft, run_on_both, record_property):
    def prepare(device):
        return partial(logits_of_one_step, kimi_draft, device)

    error = assert_close_logits(*run_on_both("Kimi-K2-sized draft, logits of one step in bfloat16", prepare))
    record_property("Result", f"relative difference {error:.4f} (at most {MAX_LOGIT_ERROR})")


def test_weights_in_gpu_memory_give_the_same_report(kimi_draft, run_on_both, record_property):
    def prepare(device):
        weights = load_file(kimi_draft / "model.safetensors", device)
        # Only the file's metadata says that the weights are synthetic, so in memory they look like an untrained draft.
        options = {"profile": PROFILE, "depth": "forward", "ignore": ["untrained"]}
        return partial(validate_checkpoint, kimi_draft, weights=weights, device=device, **options)

    on_gpu, on_cpu = run_on_both("Kimi-K2-sized draft in memory, depth `forward`", prepare)
    assert_same_report(on_gpu, on_cpu)
    record_property("Result", f"the same report, {on_gpu.parameters.total:,} parameters")
