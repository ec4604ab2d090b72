"""The torch model against its trainers, against transformers, and against itself."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import DeepseekV3Config, LlamaConfig
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXConfig, GPTNeoXRotaryEmbedding, apply_rotary_pos_emb
from transformers.models.llama import modeling_llama as llama

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.runtime import forward, load_draft, streaming
from eagle3_spec.runtime.attention import Cache, Context, Rotation
from testkit.drafts import ATTENTION, DOWN, GATE, GOLDEN, MLA, OUT, UP, K, Q, V, found, validate
from tests.rules.test_valid_drafts import ODDITIES

GOLDENS = sorted(path.name for path in GOLDEN.iterdir() if path.is_dir())
# SpecForge gives norm_output another meaning than the engines, whom the model follows.
DIFFERS = {("specforge-eagle31", "next_hidden"), ("specforge-norm-output-false", "logits")}
CAUSAL = torch.ones(12, 12, dtype=torch.bool).tril()


def inputs(model, rows=12):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(2, rows, width, generator=generator) for width in (64, model.spec.input_width))


def outputs(draft, **options):
    model = load_draft(draft.save(), **options)
    return model(*inputs(model))


@pytest.mark.parametrize("name", GOLDENS)
def test_model_matches_the_trainer(name):
    recorded = load_file(GOLDEN / f"{name}.io.safetensors")
    results = load_draft(GOLDEN / name)(recorded["input_embeds"], recorded["aux_hidden_states"])
    for key, result in zip(("logits", "next_hidden"), results, strict=True):
        gap = (result - recorded[key]).abs().max()
        assert gap > 1 if (name, key) in DIFFERS else gap < 1e-4


@pytest.mark.parametrize("name", GOLDENS)
def test_golden_draft_validates(name):
    report = validate(GOLDEN / name, depth="forward")
    assert report.ok
    assert report.forward.weights == report.parameters.weights
    assert ("norm-output" in found(report)) == (name in dict(DIFFERS))


@pytest.mark.parametrize("name", ["no embedding", "two layers", "sliding window", "MLA", "yarn added at export"])
def test_cached_steps_equal_an_uncached_recomputation(draft, name):
    model, cache = load_draft(ODDITIES[name](draft).save()), Cache()
    embeds, aux = inputs(model, 8)
    fed = [model.fuse(aux[:, :5])]
    normed, carried = model.step(embeds[:, :5], fed[0], cache)
    for row in range(5, 8):
        fed.append(carried[:, -1:])
        normed, carried = model.step(embeds[:, row : row + 1], fed[-1], cache)
        afresh, _ = model.step(embeds[:, : row + 1], torch.cat(fed, 1), Cache())
        torch.testing.assert_close(model.logits(normed), model.logits(afresh[:, -1:]), atol=1e-5, rtol=0)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LONG = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 32,
    "short_factor": [1.5] * 8,
    "long_factor": [3.0] * 8,
}


@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "default", "partial_rotary_factor": 0.25},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 2.0, "partial_rotary_factor": 0.5},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 4.0},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"partial_rotary_factor": 0.5},
        LONG,
    ],
    ids=json.dumps,
)
def test_rope_matches_transformers(draft, rope, rows):
    settings = {"max_position_embeddings": 64, "rope_parameters": rope | {"rope_theta": 500.0}}
    spec = load_draft(draft.unset("rope_theta").set(**settings).save()).spec
    # GPT-NeoX is Llama's rotation with partial rotary.
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    theirs = GPTNeoXRotaryEmbedding(GPTNeoXConfig(hidden_size=64, num_attention_heads=4, **settings))
    x, positions = torch.randn(1, 4, rows, 16, generator=torch.Generator().manual_seed(0)), torch.arange(rows)
    expected, _ = apply_rotary_pos_emb(x, x, *theirs(x, positions[None]))
    torch.testing.assert_close(Rotation(spec.rope, spec.rotary_width, positions, rows)(x), expected, atol=1e-4, rtol=0)


def test_mrope_on_text_is_the_default_rope(draft):
    plain = outputs(draft)
    torch.testing.assert_close(outputs(draft.set(rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})), plain)


def assert_same_attention(model, theirs, rotary):
    """Their module takes our weights, whose widths differ from those that it was built with."""
    ours = model.layers[0].self_attn
    assert {name for name, _ in theirs.named_parameters()} == set(ours.state_dict())
    for name, parameter in theirs.named_parameters():
        parameter.data = ours.get_parameter(name).data
    x, positions = torch.randn(2, 12, 128, generator=torch.Generator().manual_seed(0)), torch.arange(12)
    mask = torch.zeros(1, 1, 12, 12).masked_fill(~CAUSAL, -torch.inf)
    expected = theirs(hidden_states=x, position_embeddings=rotary(x, positions[None]), attention_mask=mask)[0]
    context = Context(0, Cache(), Rotation(model.spec.rope, model.spec.rotary_width, positions, 12), CAUSAL)
    torch.testing.assert_close(ours(x, context), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("query_rank", [24, None])
@pytest.mark.parametrize("rope", [{"rope_type": "default"}, YARN, YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}])
def test_mla_matches_deepseek_v3(draft, query_rank, rope):
    settings = {"rope_parameters": rope | {"rope_theta": 1e6}, "rms_norm_eps": 1e-6}
    model = load_draft(draft.mla(query_rank).set(**settings).save())
    sizes = MLA | {"q_lora_rank": query_rank, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = DeepseekV3Config(hidden_size=64, attn_implementation="eager", **sizes, **settings)
    assert_same_attention(model, deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config))


def test_biased_attention_matches_llama(draft):
    model = load_draft(draft.set(attention_bias=True).biases(Q, K, V, OUT).save())
    config = LlamaConfig(**draft.config, attn_implementation="eager")
    assert_same_attention(model, llama.LlamaAttention(config, 0), llama.LlamaRotaryEmbedding(config))


@pytest.mark.parametrize("name", ["fused projections", ".bin only", "shards", "layers.0 names", "model. prefix"])
def test_another_form_of_the_same_weights_gives_the_same_logits(draft, name):
    expected = outputs(draft)
    torch.testing.assert_close(outputs(ODDITIES[name](draft)), expected, atol=1e-6, rtol=0)


def test_strided_and_shared_storage_gives_the_same_logits(draft):
    expected, joined = outputs(draft), torch.cat([draft.tensors[GATE], draft.tensors[UP]], 1)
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


def test_draft_ids_map_through_d2t(draft):
    model = load_draft(draft.keep(torch.arange(64) * 4 + 1).save())
    assert model.target_ids(torch.tensor([0, 1, 63])).tolist() == [1, 5, 253]


def test_loading_draws_no_random_number(draft):
    folder, before = draft.embedding().save(), torch.get_rng_state()
    validate(folder, depth="forward")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loaded_draft_does_not_depend_on_its_file(draft):
    model = load_draft(draft.save(), dtype=None)
    weights = draft.folder / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert torch.equal(model.fc.weight, draft.tensors["fc.weight"])


@pytest.mark.parametrize("name", ODDITIES)
def test_no_tensor_is_made_on_a_fixed_device(draft, name):
    """Meta tensors refuse to mix with CPU ones, as CUDA tensors do."""
    model, cache = load_draft(ODDITIES[name](draft).save(), device="meta"), Cache()
    embeds, aux = (tensor.to("meta") for tensor in inputs(model))
    _, carried = model.step(embeds, model.fuse(aux), cache)
    normed, _ = model.step(embeds[:, :1], carried[:, -1:], cache)
    tokens = model.target_ids(model.logits(normed, torch.empty(64, 64, device="meta")).argmax(-1))
    assert (tokens.device.type, tokens.shape) == ("meta", (2, 1))
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers(), cache.positions)} == {"meta"}


def test_load_draft_refuses_with_the_packages_own_errors(draft):
    with pytest.raises(UsageError, match="no device"):
        load_draft(draft.save(), device="gpu")
    with pytest.raises(CannotCheckError, match="target's head"):
        outputs(draft.full_vocab().drop("lm_head.weight"))
    with pytest.raises(InvalidCheckpointError, match="tensor-missing"):
        load_draft(draft.drop(Q).save())


def test_logit_scale_multiplies_the_logits_and_not_the_state(draft):
    logits, state = outputs(draft)
    torch.testing.assert_close(outputs(draft.set(logit_scale=0.25)), (logits / 4, state))


@pytest.mark.parametrize("name", ODDITIES)
def test_weights_that_are_read_in_bands_give_the_same_outputs(draft, monkeypatch, name):
    monkeypatch.setattr(streaming, "BAND_BYTES", 3000)
    outputs, fault = [], forward._fault
    monkeypatch.setattr(forward, "_fault", lambda *step: outputs.append(step) or fault(*step))
    banded = ODDITIES[name](draft).validate(depth="forward")
    monkeypatch.setattr(streaming, "BAND_BYTES", 2**20)
    assert validate(draft.folder, depth="forward") == banded
    # Only the prefill is compared, since a rounding may change the token that the next step is fed.
    torch.testing.assert_close(outputs[0], outputs[4], atol=0.05, rtol=0.02)


def test_every_large_plain_matrix_is_read_in_bands(draft, monkeypatch):
    monkeypatch.setattr(streaming, "BAND_BYTES", 3000)
    built, build = [], forward.build_draft
    monkeypatch.setattr(forward, "build_draft", lambda *given: built.append(build(*given)) or built[0])
    assert draft.validate(depth="forward").forward.weights == 55_552
    assert {parameter.dim() for parameter in built[0].parameters() if not parameter.is_meta} == {1}
