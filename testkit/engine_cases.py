"""Named drafts for a 12-layer Llama target, shared by the tests and the conformance run.

Each case builds a valid draft, and may then damage its files or write them in another format. The case names are keys
in the stored test data, so do not rename them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import torch
from safetensors.torch import save_file

from testkit.drafts import ATTENTION, CONFIG, DOWN, GATE, IDS, KEPT, OUT, UP, Draft, K, Q, V, weight

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
TARGET = {key: value for key, value in CONFIG.items() if key not in ("draft_vocab_size", "eagle_config")}
TARGET |= {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 12}
TARGET_TABLES = {f"model.{EMBEDDING}": weight("target embedding", 256, 64), HEAD: weight("target head", 256, 64)}
WINDOW = {"sliding_window": 64, "layer_types": ["sliding_attention"]}
MLA_BIASED = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 512}


def write_target(folder, **changes):
    """Write the target with its weights, applying these changes to its config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TARGET | changes))
    tensors = {**TARGET_TABLES, "model.norm.weight": weight("norm", 64)}
    layer = {
        name: tensor for name, tensor in Draft(folder).second_layer().tensors.items() if name.startswith("layers.1")
    }
    for index in range(12):
        tensors |= {f"model.layers.{index}{name.removeprefix('layers.1')}": t.clone() for name, t in layer.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def unchanged(draft):
    return draft


@dataclass(frozen=True)
class Case:
    """A draft as it was trained, and what happens to it before it is saved."""

    then: Callable = unchanged
    """The change that is made after training, such as dropping a tensor."""
    trained: Callable = unchanged
    """The change that turns the default draft into the trained draft."""
    taps: tuple = (2, 6, 9)
    """The taps that the draft was trained on."""

    def as_trained(self, folder):
        """Return the valid draft as it was trained."""
        draft = Draft(folder).ids()
        # Sharper attention, so that a wrong RoPE shows in the logits.
        return self.trained(draft.change(Q, lambda t: t * 2).change(K, lambda t: t * 2))

    def write(self, folder):
        return self.then(self.as_trained(folder)).save()


def without(*names):
    return Case(lambda d: d.drop(*names))


def trained_with(trained, taps=(2, 6, 9)):
    return Case(unchanged, trained, taps)


def edit_quantisation(draft, **changes):
    return draft.set(quantization_config=draft.config["quantization_config"] | changes)


def targets_embedding(draft):
    """Give the draft a copy of the target's embedding table."""
    return draft.put(EMBEDDING, TARGET_TABLES[f"model.{EMBEDDING}"].clone())


def stray_file(file):
    """Return a case with an extra weights file that has the same tensor names but different values."""
    return Case(lambda d: d.extra_file(file, {name: t.flip(-1) if t.ndim == 2 else t for name, t in d.tensors.items()}))


def two_layers(draft):
    return draft.second_layer(["input_layernorm", "hidden_norm"]).change("layers.1.hidden_norm.weight", lambda t: t * 2)


def input_norm(draft):
    return draft.set(norm_before_fc=True).put("input_norm.weight", 192)


def speculators_without(draft, key):
    del draft.speculators(norm_before_residual=False).config["transformer_layer_config"][key]
    return draft


def trained_with_config(**settings):
    return trained_with(lambda d: d.set(**settings))


def config_with(**values):
    return Case(lambda d: d.set(**values))


def repeat_a_name(raw):
    """List the header's last tensor twice."""
    length = int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8 : 8 + length])
    text = f"{json.dumps(header)[:-1]}, {json.dumps(dict([header.popitem()]))[1:]}".encode()
    return len(text).to_bytes(8, "little") + text + raw[8 + length :]


def index_with(**entries):
    """Return a sharded case with these entries written into the index's weight_map."""

    def edit(raw):
        index = json.loads(raw)
        return json.dumps(index | {"weight_map": index["weight_map"] | entries}).encode()

    return Case(lambda d: d.sharded().rewrite("model.safetensors.index.json", edit))


def foreign_pickle(folder):
    """Write a harmless pickle that torch.load rejects with weights_only=True."""
    torch.save({"x": Fraction(1, 2)}, folder / "pytorch_model.bin")


def rope_parameters_only(**settings):
    """Return a case whose RoPE is set only in rope_parameters, as transformers 5 writes it."""
    return trained_with(
        lambda d: d.unset("rope_theta").set(rope_parameters={"rope_theta": 1e6, "rope_type": "default"} | settings)
    )


CASES = {
    "good": Case(),
    "layers0_names": Case(lambda d: d.replace("midlayer", "layers.0")),
    "embed_same_as_target": trained_with(targets_embedding),
    "embed_own": trained_with(Draft.embedding),
    "full_vocab_no_d2t": trained_with(Draft.full_vocab),
    "full_vocab_with_d2t": trained_with(lambda d: d.full_vocab(maps=True)),
    "pytorch_bin": Case(Draft.as_bin),
    "sharded": Case(Draft.sharded),
    "speculators_format": trained_with(
        lambda d: targets_embedding(d).speculators(norm_before_residual=True, **{IDS: [2, 5, 8]}), (2, 5, 8)
    ),
    "speculators_no_nbr_key": trained_with(lambda d: targets_embedding(d).speculators()),
    "arch_Eagle3Llama": Case(lambda d: d.set(architectures=["Eagle3LlamaForCausalLM"])),
    "head_dim_32": trained_with(lambda d: d.head_dim(32)),
    "two_layers": trained_with(two_layers),
    "fc_norm": trained_with(lambda d: d.set(fc_norm=True).fc_norms()),
    "fc_norm_legacy_names": trained_with(
        lambda d: d.set(use_aux_norm=True).fc_norms(("aux_norm_low", "aux_norm_mid", "aux_norm_high"))
    ),
    "norm_before_fc": trained_with(input_norm),
    "norm_before_residual": trained_with(lambda d: d.set(norm_before_residual=True)),
    "fp16_weights": trained_with(lambda d: d.cast(torch.float16)),
    "rope_parameters": rope_parameters_only(),
    "aux_ids_eagle_config": trained_with(lambda d: d.ids([0, 3, 7]), (1, 4, 8)),
    "aux_ids_top_level": trained_with(lambda d: d.ids(top=[1, 4, 8]), (1, 4, 8)),
    "aux_ids_both_same": trained_with(lambda d: d.ids([0, 3, 7], [0, 3, 7]), (1, 4, 8)),
    "aux4_eagle_config": trained_with(lambda d: d.ids([0, 3, 6, 8]).put("fc.weight", 64, 256), (1, 4, 7, 9)),
    **{
        f"missing_{name.split('.')[-2]}": without(name)
        for name in (Q, K, OUT, GATE, UP, "fc.weight", "norm.weight", HEAD)
    },
    **{
        f"missing_{name}": without(f"midlayer.{name}.weight")
        for name in ("input_layernorm", "post_attention_layernorm")
    },
    **{f"missing_{name}": without(name) for name in ("d2t", "t2d")},
    "prefix_model": Case(lambda d: d.prefix("model.")),
    "prefix_module": Case(lambda d: d.prefix("module.")),
    "prefix_model_hf_style": Case(lambda d: d.prefix("model.", but=(HEAD, "d2t", "t2d"))),
    "target_norm_kept": Case(lambda d: d.put("verifier_norm.weight", 64)),
    "extra_tensor": Case(lambda d: d.put("extra_head.weight", 64, 64)),
    "extra_inv_freq": Case(lambda d: d.put(f"{ATTENTION}rotary_emb.inv_freq", 8)),
    "fused_qkv": Case(lambda d: d.fuse(f"{ATTENTION}qkv_proj.weight", Q, K, V)),
    "qkv_width_H": Case(lambda d: d.put(Q, 64, 64).put(K, 32, 64).put(V, 32, 64)),
    "fc_width_2H": Case(lambda d: d.put("fc.weight", 64, 128)),
    "aux_count_eagle_config": Case(lambda d: d.ids([0, 3, 6, 8])),
    "aux_id_out_of_range": Case(lambda d: d.ids([0, 3, 40], [1, 4, 41])),
    "head_dim_omitted": Case(lambda d: d.unset("head_dim"), lambda d: d.head_dim(32)),
    "kv_heads_config_more": Case(lambda d: d.set(num_key_value_heads=4)),
    "intermediate_config_larger": Case(lambda d: d.set(intermediate_size=128)),
    "layers_config_more": Case(lambda d: d.set(num_hidden_layers=2)),
    "layers_config_fewer": Case(lambda d: d.set(num_hidden_layers=1), two_layers),
    "lm_head_rows_fewer": Case(lambda d: d.put(HEAD, 48, 64)),
    "draft_vocab_absent": Case(lambda d: d.unset("draft_vocab_size")),
    "draft_vocab_null": Case(lambda d: d.set(draft_vocab_size=None)),
    "draft_vocab_absent_full": Case(lambda d: d.unset("draft_vocab_size"), Draft.full_vocab),
    "vocab_size_mismatch": Case(lambda d: d.set(vocab_size=320)),
    "d2t_absolute": Case(lambda d: d.put("d2t", KEPT.clone())),
    "ungathered_columns": Case(lambda d: d.poke(DOWN, (..., slice(12, None)), 0)),
    "d2t_zeros": Case(lambda d: d.poke("d2t", ..., 0)),
    "d2t_float": Case(lambda d: d.change("d2t", torch.Tensor.float)),
    "d2t_int32": Case(lambda d: d.change("d2t", torch.Tensor.int)),
    "d2t_short": Case(lambda d: d.change("d2t", lambda t: t[:48])),
    "tie_embeddings": Case(lambda d: d.set(tie_word_embeddings=True)),
    "fc_norm_tensors_no_flag": Case(lambda d: d.unset("fc_norm"), lambda d: d.set(fc_norm=True).fc_norms()),
    "input_norm_no_flag": Case(lambda d: d.unset("norm_before_fc"), input_norm),
    "attn_bias_with_flag": trained_with(lambda d: d.set(attention_bias=True).biases(Q, K, V, OUT)),
    "attn_bias_flag_no_tensors": Case(lambda d: d.set(attention_bias=True)),
    "fc_bias": Case(lambda d: d.unset("bias"), lambda d: d.set(bias=True).biases("fc.weight")),
    "rope_conflict": Case(lambda d: d.set(rope_parameters={"rope_type": "default", "rope_theta": 1e4})),
    "rope_theta_absent": Case(lambda d: d.unset("rope_theta")),
    "max_position_small": Case(lambda d: d.set(max_position_embeddings=128)),
    "nan_weights": Case(lambda d: d.poke("fc.weight", (3, 5), torch.nan)),
    "truncated_file": Case(lambda d: d.rewrite("model.safetensors", lambda raw: raw[: len(raw) * 6 // 10])),
    "stray_file_sorts_after": stray_file("model_old.safetensors"),
    "stray_file_sorts_before": stray_file("backup.safetensors"),
    "stray_file_unrelated": Case(lambda d: d.extra_file("optimizer.safetensors", {"state.0.exp_avg": torch.ones(2)})),
    "shard_missing": Case(lambda d: d.sharded().remove("model-00002-of-00002.safetensors")),
    # Only the conformance run compares the cases below with the real engines.
    "ids_in_each_spelling": trained_with(lambda d: d.ids([0, 3, 7], [1, 4, 8]), (1, 4, 8)),
    "ids_unsorted": trained_with(lambda d: d.ids([7, 0, 3], [8, 1, 4]), (1, 4, 8)),
    "ids_under_another_key": trained_with(lambda d: d.set(target_layer_ids=[0, 3, 7]), (1, 4, 8)),
    "last_tap": trained_with(lambda d: d.ids([1, 5, 11], [2, 6, 12]), (2, 6, 12)),
    "one_aux_state": trained_with(lambda d: d.ids([7], [8]).put("fc.weight", 64, 64), (8,)),
    "angelslim_ids": trained_with(
        lambda d: d.set(architectures=["Eagle3LlamaForCausalLM"], aux_hidden_states_layer_ids=[0, 3, 7]), (1, 4, 8)
    ),
    "original_layout": Case(lambda d: d.set(architectures=["LlamaForCausalLM"], num_hidden_layers=4).as_bin()),
    "speculators_plain": trained_with(
        lambda d: d.speculators(norm_before_residual=False, norm_output=True, **{IDS: [1, 4, 8]}), (1, 4, 8)
    ),
    "speculators_four_states": trained_with(
        lambda d: d.put("fc.weight", 64, 256).speculators(norm_before_residual=False, **{IDS: [1, 4, 7, 9]}),
        (1, 4, 7, 9),
    ),
    **{
        f"speculators_without_{key}": Case(
            lambda d, key=key: speculators_without(d, key), lambda d: d.set(rms_norm_eps=1e-6)
        )
        for key in ("hidden_act", "rms_norm_eps", "head_dim", "max_position_embeddings", "tie_word_embeddings")
    },
    "qwen3_class": trained_with(
        lambda d: d.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms()
    ),
    "qk_norms_in_llama_class": trained_with(lambda d: d.set(model_type="qwen3").qk_norms()),
    **{
        f"model_type_{name}": Case(lambda d, name=name: d.set(model_type=name))
        for name in ("qwen2", "phi3", "kimi_k2", "deepseek_v3")
    },
    "no_head": trained_with(lambda d: d.full_vocab().drop(HEAD)),
    "no_head_null_size": trained_with(lambda d: d.full_vocab().drop(HEAD).set(draft_vocab_size=None)),
    "own_head_null_size": trained_with(lambda d: d.full_vocab().set(draft_vocab_size=None)),
    "null_target_hidden_size": Case(lambda d: d.set(target_hidden_size=None)),
    "no_dtype": Case(lambda d: d.unset("torch_dtype")),
    "norm_output": trained_with(lambda d: d.set(norm_output=True)),
    "mlp_bias": trained_with(lambda d: d.set(mlp_bias=True).biases(GATE, UP, DOWN)),
    "fc_bias_with_flag": trained_with(lambda d: d.set(bias=True).biases("fc.weight")),
    "heads_do_not_divide": trained_with(lambda d: d.set(num_attention_heads=6).put(Q, 96, 128).put(OUT, 64, 96)),
    "later_norm_named_hidden": trained_with(
        lambda d: d.second_layer(["hidden_norm"]).change("layers.1.hidden_norm.weight", lambda t: t * 2)
    ),
    "numbered_midlayer": Case(lambda d: d.replace("midlayer", "midlayer.0")),
    "fused_gate_up": Case(lambda d: d.fuse("midlayer.mlp.gate_up_proj.weight", GATE, UP)),
    "intermediate_config_smaller": Case(lambda d: d.set(intermediate_size=48)),
    "quoted_number": Case(lambda d: d.set(hidden_size="64")),
    "float_for_integer": Case(lambda d: d.set(draft_vocab_size=64.0)),
    "byte_order_mark": Case(lambda d: d.rewrite("config.json", lambda raw: b"\xef\xbb\xbf" + raw)),
    "frequency_order": trained_with(lambda d: d.keep(KEPT.flip(0)).drop("t2d")),
    "rope_linear": trained_with_config(rope_scaling={"rope_type": "linear", "factor": 4.0}),
    "rope_dynamic": trained_with_config(rope_scaling={"rope_type": "dynamic", "factor": 8.0}),
    "rope_llama3": trained_with_config(
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    ),
    "rope_yarn": trained_with_config(rope_scaling=YARN),
    "rope_yarn_new_spelling": rope_parameters_only(**YARN),
    "rope_yarn_mscales": trained_with_config(rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}),
    "rope_yarn_attention_factor": trained_with_config(rope_scaling=YARN | {"attention_factor": 0.8}),
    "rope_partial_top_level": trained_with_config(partial_rotary_factor=0.5),
    "rope_partial_nested": rope_parameters_only(partial_rotary_factor=0.5),
    "rope_mrope": rope_parameters_only(mrope_section=[2, 3, 3]),
    # The cases below check that the effect which a rule declares is what happens in the real engines.
    "ids_empty": config_with(eagle_config={IDS: []}),
    "ids_empty_at_the_top": config_with(**{IDS: []}),
    "name_twice_in_the_header": Case(lambda d: d.rewrite("model.safetensors", repeat_a_name)),
    "foreign_pickle_beside": Case(lambda d: d.then(foreign_pickle)),
    "foreign_pickle_alone": Case(lambda d: d.then(foreign_pickle).remove("model.safetensors")),
    "pickle_protocol_4": Case(lambda d: d.as_bin(pickle_protocol=4)),
    "index_lists_a_ghost": index_with(ghost="model-00001-of-00002.safetensors"),
    "index_names_the_wrong_shard": index_with(**{Q: "model-00002-of-00002.safetensors"}),
    "shard_missing_without_an_index": Case(
        lambda d: d.sharded().remove("model.safetensors.index.json").remove("model-00001-of-00002.safetensors")
    ),
    "rope_factor_without_a_type": Case(
        lambda d: d.set(rope_scaling={"factor": 8.0}), lambda d: d.set(rope_scaling={"type": "linear", "factor": 8.0})
    ),
    "rope_type_without_a_factor": config_with(rope_scaling={"rope_type": "linear"}),
    "rope_theta_null": config_with(rope_theta=None),
    "dtype_conflict": config_with(dtype="bfloat16", torch_dtype="float16"),
    "dtype_misspelt": config_with(torch_dtype="bf16"),
    "hidden_act_gelu": trained_with(lambda d: d.set(hidden_act="gelu")),
    "hidden_size_absent": Case(lambda d: d.unset("hidden_size")),
    "intermediate_size_absent": Case(lambda d: d.unset("intermediate_size")),
    "model_type_absent": Case(lambda d: d.unset("model_type")),
    "layer_types_too_long": config_with(layer_types=["full_attention"] * 2),
    "quoted_flag": config_with(tie_word_embeddings="false"),
    "quoted_token_id": config_with(bos_token_id="1"),
    "quoted_rope_theta": config_with(rope_theta="1000000.0"),
    "quoted_step_num": config_with(step_num="3"),
    "integer_for_float": config_with(initializer_range=0),
    "heads_do_not_divide_in_qwen3": trained_with(
        lambda d: d.set(model_type="qwen3", num_attention_heads=6).put(Q, 96, 128).put(OUT, 64, 96)
    ),
    "initializer_range_above_one": config_with(initializer_range=2.0),
    "no_positions": config_with(max_position_embeddings=0),
    "mla": trained_with(Draft.mla),
    "mla_yarn": trained_with(lambda d: d.mla().set(rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0})),
    "mla_eagle31": trained_with(lambda d: d.mla().set(fc_norm=True, norm_output=True).fc_norms()),
    "mla_without_query_rank": trained_with(lambda d: d.mla(None)),
    "mla_model_type_deepseek_v3": trained_with(lambda d: d.mla().set(model_type="deepseek_v3")),
    "mla_window": trained_with(lambda d: d.mla().set(**WINDOW)),
    "mla_bias": trained_with(
        lambda d: d.mla().set(attention_bias=True).biases(*(f"{ATTENTION}{name}.weight" for name in MLA_BIASED))
    ),
    "mla_fp8": trained_with(lambda d: d.mla().fp8_layer()),
    "mla_default_context": trained_with(lambda d: d.mla().unset("max_position_embeddings")),
    "fp8": trained_with(Draft.fp8_layer),
    "fp8_fc_by_its_short_name": trained_with(lambda d: d.fp8_layer(["fc", "lm_head"])),
    "fp8_fc_too": trained_with(lambda d: d.fp8("fc.weight").fp8_layer(["lm_head"])),
    "fp8_one_matrix": Case(lambda d: edit_quantisation(d, ignored_layers=["model.fc"]), Draft.fp8),
    "fp8_head_too": trained_with(lambda d: d.fp8(HEAD).fp8_layer(["model.fc"])),
    "int4": trained_with(Draft.integers),
    "int8_fc_too": trained_with(lambda d: d.integers(*d.layer_matrices(), "fc.weight", bits=8, ignore=["lm_head"])),
    "int8_head_alone": trained_with(lambda d: d.integers(HEAD, bits=8, targets=["re:.*lm_head"], ignore=[])),
    "int8_head_not_listed": trained_with(lambda d: d.integers(*d.layer_matrices(), HEAD, bits=8, ignore=["model.fc"])),
    "int4_fc_by_its_short_name": trained_with(lambda d: d.integers(ignore=["fc", "lm_head"])),
    "int4_one_matrix": Case(
        lambda d: edit_quantisation(d, ignore=["model.fc", "lm_head"]),
        lambda d: d.integers(DOWN, ignore=["model.fc", "lm_head", "re:.*(attn|gate_proj|up_proj)"]),
    ),
    "int8_by_row": trained_with(lambda d: d.integers(bits=8, group=None)),
    "nvfp4": trained_with(Draft.nvfp4),
    "nvfp4_head_too": trained_with(lambda d: d.nvfp4(*d.layer_matrices(), HEAD, ignore=["fc"])),
    "nvfp4_fc_too": trained_with(lambda d: d.nvfp4(*d.layer_matrices(), "fc.weight", ignore=["lm_head"])),
    "nvfp4_head_not_ignored": trained_with(lambda d: d.nvfp4(ignore=["fc"])),
    "automodel": trained_with(lambda d: targets_embedding(d).automodel()),
    "automodel_window": trained_with(lambda d: d.automodel(sliding_window=64, layer_types=["sliding_attention"] * 12)),
    "automodel_mla_yarn": trained_with(
        lambda d: d.mla().automodel(rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0})
    ),
    "deepspec": trained_with(Draft.deepspec, (2, 4, 6, 8, 10)),
    "no_architectures": Case(lambda d: d.unset("architectures")),
    "window": trained_with(lambda d: d.set(**WINDOW)),
    "window_without_layer_types": trained_with(lambda d: d.set(use_sliding_window=True, sliding_window=64)),
    "qwen_window": trained_with(
        lambda d: d.set(model_type="qwen2", use_sliding_window=True, sliding_window=64, max_window_layers=0)
    ),
    "qwen_window_off": config_with(model_type="qwen3", use_sliding_window=False, **WINDOW),
    "post_norm": trained_with(lambda d: d.set(eagle_config={"return_hidden_post_norm": True})),
    "llama4_wider_mlp": config_with(model_type="llama4_text", intermediate_size_mlp=128),
    "llama4_narrower_mlp": config_with(model_type="llama4_text", intermediate_size_mlp=64),
    "n_predict": config_with(n_predict=2),
    "logit_scale": trained_with(lambda d: d.set(logit_scale=0.5)),
    "sliding_without_a_window": config_with(layer_types=["sliding_attention"]),
    "ids_negative": Case(lambda d: d.ids([-1, 5, 8])),
    "t2d_unfilled": Case(lambda d: d.poke("t2d", ..., False)),
}

ENGINES = ("sglang", "sglang@0.5.4", "vllm", "vllm@0.11.0", "tensorrt-llm", "llama.cpp")
"""The keys of the newest and the oldest release of each engine."""
