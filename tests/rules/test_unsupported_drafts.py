"""Drafts that eagle3-spec cannot check, and models that only look like an EAGLE-3 draft."""

import pytest
import torch

from testkit.drafts import ATTENTION, Q, found

HEAD = "lm_head.weight"


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("parallel drafting", lambda d: d.put("mask_hidden", 1, 1, 192)),
        ("parallel drafting", lambda d: d.set(architectures=["PEagleDraftModel"])),
        ("parallel drafting", lambda d: d.speculators(speculators_model_type="peagle")),
        ("mixture-of-experts", lambda d: d.replace("mlp.", "mlp.experts.0.")),
        ("packed", lambda d: d.drop(Q).put(f"{ATTENTION}q_proj.qweight", torch.ones(16, 64).int())),
        ("packed", lambda d: d.put(Q, torch.ones(64, 64).byte()).put(f"{Q}_scale", 64, 8)),
        ("legacy format", lambda d: d.as_bin(_use_new_zipfile_serialization=False)),
    ],
)
def test_an_unsupported_variant_exits_3_and_says_what_was_checked(draft, cli, words, change):
    report = change(draft).validate()
    assert words in report.incomplete
    assert (found(report, "error"), report.ok) == ([], False)
    assert "config-field" in report.passed
    assert "tensor-shape" in {skip.rule for skip in report.skipped}
    assert cli("validate", draft.folder)[0] == 3


def test_an_unsupported_variant_with_an_error_exits_1(draft, cli):
    assert cli("validate", draft.put("mask_hidden", 1, 1, 192).poke(Q, (0, 0), torch.nan).save())[0] == 1


def as_eagle_1(draft):
    draft.drop("d2t", "t2d", HEAD, "norm.weight", "midlayer.hidden_norm.weight").put("fc.weight", 64, 128)
    return draft.replace("midlayer", "layers.0")


def with_plain_llama_config(draft):
    return draft.ids().unset("draft_vocab_size").set(architectures=["LlamaForCausalLM"])


def as_full_model(draft):
    return draft.second_layer().drop("d2t", "t2d", "fc.weight", "layers.0.hidden_norm.weight").prefix("model.")


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("EAGLE-1", lambda d: with_plain_llama_config(as_eagle_1(d))),
        ("EAGLE-1", as_eagle_1),
        ("full model", lambda d: with_plain_llama_config(as_full_model(d))),
        ("full model", as_full_model),
        ("Medusa", lambda d: setattr(d, "config", {"medusa_num_heads": 5})),
        ("MTP", lambda d: d.set(architectures=["DeepseekV3ForCausalLMNextN"])),
    ],
)
def test_another_kind_of_model_gets_one_error(draft, words, change):
    change(draft)
    report = draft.validate(depth="forward")
    assert found(report) == ["not-eagle3"]
    assert words in report.findings[0].message
