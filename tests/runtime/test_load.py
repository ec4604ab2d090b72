"""Test that `load_draft` reads every storage format correctly, and reports errors clearly."""

import pytest
import torch

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.runtime import load_draft
from testkit.drafts import ATTENTION, DOWN, GATE, UP, Q, validate
from tests.algorithms.eagle3.test_model import outputs
from tests.rules.test_valid_drafts import UNUSUAL_DRAFTS


@pytest.mark.parametrize("name", ["fused projections", ".bin only", "shards", "layers.0 names", "model. prefix"])
def test_other_storage_formats_give_the_same_logits(draft, name):
    expected = outputs(draft)
    torch.testing.assert_close(outputs(UNUSUAL_DRAFTS[name](draft)), expected, atol=1e-6, rtol=0)


def test_strided_and_shared_storage_gives_the_same_logits(draft):
    expected = outputs(draft)
    joined = torch.cat([draft.tensors[GATE], draft.tensors[UP]], 1)
    draft.as_bin().put(GATE, joined[:, :64]).put(UP, joined[:, 64:]).change(DOWN, lambda t: t.T.contiguous().T)
    torch.testing.assert_close(outputs(draft.change("d2t", lambda t: t.repeat_interleave(2)[::2])), expected)
    assert draft.validate().findings == []


@pytest.mark.parametrize(
    ("shape", "spread", "settings"),
    [
        ((), lambda s: s, {}),
        ((64, 1), lambda s: s, {}),
        ((64,), lambda s: s[:, None], {}),
        ((2, 3), lambda s: torch.kron(s, torch.ones(48, 48))[:64, :128], {"weight_block_size": [48, 48]}),
    ],
)
def test_fp8_runs_dequantised(draft, shape, spread, settings):
    scale = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5) / 64
    name = f"{ATTENTION}q_proj.weight_scale_inv"
    draft.fp8(Q, shape, "weight_scale_inv", **settings).put(name, scale)
    loaded = load_draft(draft.save()).layers[0].self_attn.q_proj.weight
    torch.testing.assert_close(loaded, draft.tensors[Q].float() * spread(scale))


def test_loading_draws_no_random_number(draft):
    folder = draft.embedding().save()
    before = torch.get_rng_state()
    validate(folder, depth="forward")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loaded_draft_does_not_depend_on_its_file(draft):
    model = load_draft(draft.save(), dtype=None)
    weights = draft.folder / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert torch.equal(model.fc.weight, draft.tensors["fc.weight"])


def test_load_draft_raises_the_packages_own_errors(draft):
    with pytest.raises(UsageError, match="no device"):
        load_draft(draft.save(), device="gpu")
    with pytest.raises(CannotCheckError, match="target's lm_head"):
        outputs(draft.full_vocab().drop("lm_head.weight"))
    with pytest.raises(InvalidCheckpointError, match="tensor-missing"):
        load_draft(draft.drop(Q).save())
