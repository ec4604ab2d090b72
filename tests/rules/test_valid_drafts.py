"""Unusual but valid drafts pass at every depth, and their parameter counts match the stored tensors."""

import pytest
import torch

from testkit.drafts import ATTENTION, DOWN, GATE, IDS, KEPT, OUT, UP, K, Q, V, found

HEAD = "lm_head.weight"
NO_AUX = {"use_aux_hidden_state": False}
LEGACY_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")

UNUSUAL_DRAFTS = {
    "no embedding": lambda d: d,
    "own embedding": lambda d: d.embedding(),
    "no head at the full vocabulary": lambda d: d.full_vocab().drop(HEAD),
    "tied head": lambda d: d.full_vocab().drop(HEAD).embedding().set(tie_word_embeddings=True),
    "no maps at the full vocabulary": lambda d: d.full_vocab(),
    "no draft_vocab_size": lambda d: d.full_vocab().unset("draft_vocab_size"),
    "null draft_vocab_size": lambda d: d.full_vocab().drop(HEAD).set(draft_vocab_size=None),
    "zero d2t at the full vocabulary": lambda d: d.full_vocab(maps=True),
    "unfilled t2d at the full vocabulary": lambda d: d.full_vocab(maps=True).poke("t2d", ..., False),
    "d2t without t2d": lambda d: d.drop("t2d"),
    "evenly spaced tokens": lambda d: d.keep(torch.arange(64) * 4 + 1),
    "d2t in frequency order": lambda d: d.keep(KEPT.flip(0)).drop("t2d"),
    "int32 d2t": lambda d: d.change("d2t", lambda t: t.int()),
    "heads wider than the hidden size": lambda d: d.head_dim(32),
    "heads that do not divide it": lambda d: d.set(num_attention_heads=6).put(Q, 96, 128).put(OUT, 64, 96),
    "narrower than the target": lambda d: d.narrow(),
    "null target_hidden_size": lambda d: d.set(target_hidden_size=None),
    "no aux ids": lambda d: d.ids(),
    "null aux ids": lambda d: d.set(eagle_config={IDS: None}),
    "null eagle_config": lambda d: d.set(eagle_config=None),
    "late aux ids": lambda d: d.ids(top=[10, 11, 12]),
    "four aux states": lambda d: d.ids([1, 3, 5, 8]).put("fc.weight", 64, 256),
    "one aux state": lambda d: d.ids([8]).put("fc.weight", 64, 64),
    "no aux states, no fc": lambda d: d.set(eagle_config=NO_AUX).drop("fc.weight"),
    "no aux states, unused fc": lambda d: d.set(eagle_config=NO_AUX),
    "two layers": lambda d: d.second_layer(),
    "two layers, hidden_norm": lambda d: d.second_layer(["hidden_norm"]),
    "two layers, both norms": lambda d: d.second_layer(["hidden_norm", "input_layernorm"]),
    "two layers from Megatron": lambda d: d.second_layer(["hidden_norm"]).replace("layers.", "midlayer."),
    "40 layers in the original layout": lambda d: d.set(architectures=["LlamaForCausalLM"], num_hidden_layers=40),
    "original layout, full vocabulary": lambda d: (
        d.full_vocab().ids().unset("draft_vocab_size").set(architectures=["LlamaForCausalLM"])
    ),
    "layers.0 names": lambda d: d.replace("midlayer", "layers.0"),
    "model. prefix": lambda d: d.prefix("model.", but=(HEAD, "d2t", "t2d")),
    "Eagle3LlamaForCausalLM": lambda d: d.set(architectures=["Eagle3LlamaForCausalLM"]),
    "Eagle3Speculator": lambda d: d.embedding().speculators(norm_before_residual=True),
    "Eagle3DraftModel": lambda d: d.speculators(architectures=["Eagle3DraftModel"], target_hidden_size=None),
    "phi3": lambda d: d.set(model_type="phi3"),
    "qwen2 with stale keys": lambda d: d.set(model_type="qwen2", max_window_layers=48, decoder_sparse_step=1),
    "stale MLA keys": lambda d: d.set(kv_lora_rank=512, q_lora_rank=1536),
    "input_norm": lambda d: d.set(norm_before_fc=True).put("input_norm.weight", 192),
    "fc_norm": lambda d: d.set(fc_norm=True).fc_norms(),
    "legacy fc_norm": lambda d: d.set(use_aux_norm=True).fc_norms(LEGACY_NORMS),
    "Qwen3 class": lambda d: d.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms(),
    "qwen3 type with norms": lambda d: d.set(model_type="qwen3").qk_norms(),
    "qwen3 type without norms": lambda d: d.set(model_type="qwen3"),
    "attention biases": lambda d: d.set(attention_bias=True).biases(Q, K, V, OUT),
    "MLP biases": lambda d: d.set(mlp_bias=True).biases(GATE, UP, DOWN),
    "fc bias": lambda d: d.set(bias=True).biases("fc.weight"),
    "fc and output bias": lambda d: d.set(bias=True).biases("fc.weight", OUT),
    "zero biases": lambda d: d.set(bias=True).put("fc.bias", torch.zeros(64).bfloat16()),
    "fused projections": lambda d: d.fuse(f"{ATTENTION}qkv_proj.weight", Q, K, V).fuse(
        "midlayer.mlp.gate_up_proj.weight", GATE, UP
    ),
    "rotary cache": lambda d: d.put(f"{ATTENTION}rotary_emb.inv_freq", 8),
    "sliding window": lambda d: d.set(use_sliding_window=True, sliding_window=2),
    "FP8": lambda d: d.fp8(activation_scheme="static").put(f"{ATTENTION}q_proj.input_scale", torch.ones(())),
    "FP8 in ModelOpt's blocks": lambda d: d.fp8(Q, (2, 1, 4, 1)),
    "no aux states, empty ids": lambda d: d.set(eagle_config=NO_AUX | {IDS: []}).drop("fc.weight"),
    "MLA": lambda d: d.mla(),
    "MLA without a query rank": lambda d: d.mla(None),
    "yarn added at export": lambda d: d.set(
        rope_scaling={"type": "yarn", "factor": 32, "original_max_position_embeddings": 2048}
    ),
    "mrope": lambda d: d.set(rope_scaling={"type": "mrope", "rope_type": "default", "mrope_section": [2, 3, 3]}),
    "2048 positions": lambda d: d.set(max_position_embeddings=2048),
    "float16": lambda d: d.cast(torch.float16),
    "float32 norms": lambda d: d.change("norm.weight", lambda t: t.float()),
    ".bin only": lambda d: d.as_bin(),
    "shards": lambda d: d.sharded(),
    "shards without an index": lambda d: d.sharded().remove("model.safetensors.index.json"),
    "newer Kimi keys": lambda d: d.set(target_model_type="kimi_k2", step_num=3),
}


@pytest.mark.parametrize("name", UNUSUAL_DRAFTS)
def test_an_unusual_draft_passes(draft, name):
    report = UNUSUAL_DRAFTS[name](draft).validate(depth="forward")
    assert found(report, "error") == []
    assert report.ok
    assert report.forward.steps == 3
    counted = [tensor for key, tensor in draft.tensors.items() if not key.endswith(("_scale", "inv_freq"))]
    assert report.parameters.total == report.parameters.stored == sum(tensor.numel() for tensor in counted)


def test_an_ordinary_draft_has_no_finding(draft):
    assert draft.validate(depth="forward").findings == []


@pytest.mark.parametrize(
    ("trainer_format", "change"),
    [
        ("specforge", lambda d: d),
        ("eagle", lambda d: d.set(architectures=["LlamaForCausalLM"])),
        ("speculators", lambda d: d.speculators()),
        ("modelopt", lambda d: d.set(eagle_config={"use_last_layernorm": True, "parallel_draft_step": 1})),
        ("angelslim", lambda d: d.set(architectures=["Eagle3LlamaForCausalLM"], aux_hidden_states_layer_ids=[1, 5, 8])),
        ("torchspec", lambda d: d.set(_torchspec_version="0.0.1")),
    ],
)
def test_trainer_format_is_detected(draft, trainer_format, change):
    report = change(draft).validate(depth="forward")
    assert (report.dialect, report.ok) == (trainer_format, True)


@pytest.mark.parametrize(
    ("name", "contract"),
    [("newer Kimi keys", "v1"), ("two layers", "v2"), ("fc_norm", "v2"), ("four aux states", "v2"), ("MLA", "v2")],
)
def test_report_gives_the_lowest_contract_that_the_draft_meets(draft, name, contract):
    assert UNUSUAL_DRAFTS[name](draft).validate().contract == contract


def test_a_local_schema_is_no_local_path(draft):
    assert found(draft.set(**{"$schema": "./eagle3.schema.json"}).validate()) == []
