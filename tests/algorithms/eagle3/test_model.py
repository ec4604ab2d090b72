"""Test the EAGLE-3 torch model, by comparing it with its trainers' recorded outputs and with itself."""

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import CannotCheckError
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache
from eagle3_spec.runtime.proposer import Proposer
from testkit.drafts import GOLDEN, found, validate
from tests.rules.test_valid_drafts import UNUSUAL_DRAFTS

GOLDENS = sorted(path.name for path in GOLDEN.iterdir() if path.is_dir())
# SpecForge and the engines interpret norm_output differently. The model follows the engines.
KNOWN_DIFFERENCES = {("specforge-eagle31", "next_hidden"), ("specforge-norm-output-false", "logits")}


def inputs(model, rows=12):
    """Return random embeddings and aux hidden states for a batch of two sequences."""
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(2, rows, width, generator=generator) for width in (64, model.spec.input_width))


def outputs(draft, **options):
    """Save and load the draft, and return the logits and hidden states of its first step."""
    model = load_draft(draft.save(), **options)
    return model(*inputs(model))


@pytest.mark.parametrize("name", GOLDENS)
def test_model_matches_the_trainer(name):
    recorded = load_file(GOLDEN / f"{name}.io.safetensors")
    results = load_draft(GOLDEN / name)(recorded["input_embeds"], recorded["aux_hidden_states"])
    for key, result in zip(("logits", "next_hidden"), results, strict=True):
        gap = (result - recorded[key]).abs().max()
        assert gap > 1 if (name, key) in KNOWN_DIFFERENCES else gap < 1e-4


@pytest.mark.parametrize("name", GOLDENS)
def test_golden_draft_validates(name):
    report = validate(GOLDEN / name, depth="forward")
    assert report.ok
    assert report.forward.weights == report.parameters.weights
    assert ("norm-output" in found(report)) == (name in dict(KNOWN_DIFFERENCES))


@pytest.mark.parametrize("name", ["no embedding", "two layers", "sliding window", "MLA", "yarn added at export"])
def test_cached_steps_equal_an_uncached_recomputation(draft, name):
    model = load_draft(UNUSUAL_DRAFTS[name](draft).save())
    cache = Cache()
    embeds, aux = inputs(model, 8)
    fed = [model.fuse(aux[:, :5])]
    normed, next_state = model.step(embeds[:, :5], fed[0], cache)
    for row in range(5, 8):
        fed.append(next_state[:, -1:])
        normed, next_state = model.step(embeds[:, row : row + 1], fed[-1], cache)
        recomputed, _ = model.step(embeds[:, : row + 1], torch.cat(fed, 1), Cache())
        torch.testing.assert_close(model.logits(normed), model.logits(recomputed[:, -1:]), atol=1e-5, rtol=0)


def test_mrope_on_text_is_the_default_rope(draft):
    plain = outputs(draft)
    torch.testing.assert_close(outputs(draft.set(rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})), plain)


def test_draft_ids_map_through_d2t(draft):
    model = load_draft(draft.keep(torch.arange(64) * 4 + 1).save())
    assert model.target_ids(torch.tensor([0, 1, 63])).tolist() == [1, 5, 253]


@pytest.mark.parametrize("name", UNUSUAL_DRAFTS)
def test_no_tensor_is_made_on_a_fixed_device(draft, name):
    """The meta device replaces a GPU here: mixing meta and CPU tensors is an error, as it is for CUDA tensors."""
    model = load_draft(UNUSUAL_DRAFTS[name](draft).save(), device="meta")
    cache = Cache()
    embeds, aux = (tensor.to("meta") for tensor in inputs(model))
    _, next_state = model.step(embeds, model.fuse(aux), cache)
    normed, _ = model.step(embeds[:, :1], next_state[:, -1:], cache)
    tokens = model.target_ids(model.logits(normed, torch.empty(64, 64, device="meta")).argmax(-1))
    assert (tokens.device.type, tokens.shape) == ("meta", (2, 1))
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers(), cache.positions)} == {"meta"}


def test_logit_scale_multiplies_the_logits_and_not_the_state(draft):
    logits, state = outputs(draft)
    torch.testing.assert_close(outputs(draft.set(logit_scale=0.25)), (logits / 4, state))


def test_a_model_that_cannot_draft_from_every_row_says_that_the_probe_does_not_support_it(draft):
    model = load_draft(draft.save())
    with pytest.raises(CannotCheckError, match="The probe does not support EAGLE-3 drafts"):
        Proposer.propose_from_every_row(model, None, [1, 2], None, model.head, 1, 0)
