"""A GPU gives the CPU's results. `make gpu-check` runs these."""

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import probe_checkpoint
from eagle3_spec.runtime import load_draft
from testkit.drafts import GOLDEN, Q, validate
from testkit.tiny_target import probe
from tests.algorithms.eagle3.test_model import GOLDENS
from tests.commands.probe.test_probe import figures
from tests.commands.test_in_memory import as_module, outcome
from tests.rules.test_valid_drafts import ODDITIES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", GOLDENS)
def test_the_model_gives_the_cpus_outputs(gpu, name):
    recorded = load_file(GOLDEN / f"{name}.io.safetensors")
    given = recorded["input_embeds"], recorded["aux_hidden_states"]
    on_gpu = load_draft(GOLDEN / name, device=gpu)(*(tensor.to(gpu) for tensor in given))
    torch.testing.assert_close([t.cpu() for t in on_gpu], list(load_draft(GOLDEN / name)(*given)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ODDITIES)
def test_a_sound_draft_runs(gpu, draft, name):
    report = ODDITIES[name](draft).validate(depth="forward", device=gpu)
    assert (report.ok, report.forward.device) == (True, gpu)


def test_weights_in_its_memory(gpu, draft):
    module = as_module(draft.poke(Q, (3, 5), float("nan")).tensors).to(gpu)
    assert outcome(validate(draft.config, weights=module)) == outcome(draft.validate())


def test_the_probe_gives_the_cpus_figures_and_diagnosis(gpu, tiny):
    options = {"prompts": tiny.prompts, "dtype": "float32", "diagnose": True}
    on_gpu, on_cpu = probe_checkpoint(tiny.draft, tiny.target, device=gpu, **options), probe(tiny, **options)
    assert figures(on_gpu).expected == figures(on_cpu)
    assert on_gpu.diagnosis.taps == on_cpu.diagnosis.taps


def test_the_default_device_is_the_gpu(gpu, tiny):
    kind = torch.device(gpu).type
    asked = "cpu" if kind == "cpu" else "auto"  # a rehearsal stays on the CPU, even beside a GPU
    report = probe_checkpoint(tiny.draft, tiny.target, device=asked)
    assert (report.device, validate(tiny.draft, depth="forward", device=asked).forward.device) == (kind, kind)
    assert report.accept_length == pytest.approx(probe(tiny, prompts=None).accept_length, rel=0.05)
