"""A GPU gives the same results as the CPU for small drafts. `make gpu-check` runs these tests."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import probe_checkpoint
from eagle3_spec.runtime import load_draft
from testkit.block_drafts import GOLDEN_BLOCKS, golden_outputs
from testkit.drafts import GOLDEN, Q, validate
from testkit.tiny_target import probe
from tests.rules.test_valid_drafts import UNUSUAL_DRAFTS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", sorted(path.name for path in GOLDEN.iterdir() if path.is_dir()))
def test_the_trainers_drafts_give_the_same_outputs(gpu, name):
    recorded = load_file(GOLDEN / f"{name}.io.safetensors")
    inputs = [recorded["input_embeds"], recorded["aux_hidden_states"]]
    on_gpu = load_draft(GOLDEN / name, device=gpu)(*(tensor.to(gpu) for tensor in inputs))
    on_cpu = load_draft(GOLDEN / name)(*inputs)
    torch.testing.assert_close([tensor.cpu() for tensor in on_gpu], list(on_cpu), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sorted(path.name for path in GOLDEN_BLOCKS.iterdir() if path.is_dir()))
def test_the_trainers_block_drafts_give_the_same_outputs_and_pass(gpu, name):
    torch.testing.assert_close(golden_outputs(name, device=gpu), golden_outputs(name), atol=1e-4, rtol=0)
    report = validate(GOLDEN_BLOCKS / name, depth="forward", device=gpu)
    assert (report.ok, report.forward.device) == (True, gpu)


@pytest.mark.parametrize("name", UNUSUAL_DRAFTS)
def test_unusual_valid_drafts_pass_the_forward_check(gpu, draft, name):
    report = UNUSUAL_DRAFTS[name](draft).validate(depth="forward", device=gpu)
    assert (report.ok, report.forward.device) == (True, gpu)


def test_weights_in_gpu_memory_give_the_same_report(gpu, draft):
    def findings(report):
        return [finding.model_dump(exclude={"line", "hint"}) for finding in report.findings]

    tensors = draft.poke(Q, (3, 5), float("nan")).tensors
    on_gpu = validate(draft.config, weights={name: tensor.to(gpu) for name, tensor in tensors.items()})
    assert not on_gpu.ok
    assert on_gpu == validate(draft.config, weights=tensors)
    assert findings(on_gpu) == findings(draft.validate())


def test_the_probe_gives_the_same_accept_length(tiny, run_on_both, record_property):
    def prepare(device):
        return partial(probe_checkpoint, tiny.draft, tiny.target, prompts=tiny.prompts, device=device, dtype="float32")

    on_gpu, on_cpu = run_on_both("`probe` of a tiny draft and target", prepare)
    record_property("Result", f"accept length {on_gpu.accept_length:.3f}, and {on_cpu.accept_length:.3f} on the CPU")
    assert on_gpu.accept_length == pytest.approx(on_cpu.accept_length, abs=0.02)


def test_the_probe_gives_the_same_steps_and_diagnosis(gpu, tiny):
    def figures(report):
        return [report.accept_length, *(x for step in report.steps for x in (step.rows, step.top1, step.overlap))]

    options = {"prompts": tiny.prompts, "dtype": "float32", "diagnose": True}
    on_gpu = probe_checkpoint(tiny.draft, tiny.target, device=gpu, **options)
    on_cpu = probe(tiny, **options)
    assert figures(on_gpu) == pytest.approx(figures(on_cpu), abs=1e-4)
    assert on_gpu.diagnosis.taps == on_cpu.diagnosis.taps


def test_the_default_device_is_the_gpu(gpu, tiny):
    device_type = torch.device(gpu).type
    device = "cpu" if device_type == "cpu" else "auto"  # a rehearsal stays on the CPU, even if there is a GPU
    report = probe_checkpoint(tiny.draft, tiny.target, device=device)
    assert report.device == device_type
    assert validate(tiny.draft, depth="forward", device=device).forward.device == device_type
    assert report.accept_length == pytest.approx(probe(tiny, prompts=None).accept_length, rel=0.05)
