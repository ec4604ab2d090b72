"""Verdicts for targets other than a Llama, and for keys that only some engine reads, by the engines' source."""

import json
from itertools import count

import pytest
import torch

from eagle3_spec import inspect_checkpoint, launch_command
from testkit.drafts import CONFIG, found, validate
from testkit.engine_cases import CASES, TARGET

DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "kv_lora_rank": 16}
SPARSE = DEEPSEEK | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "index_topk": 2048}
GPT_OSS = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "torch_dtype": None}
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4"}}
BACKEND = "--speculative-draft-attention-backend triton"


@pytest.fixture
def target_with(tmp_path):
    numbers = count()

    def write(changes=None, base=TARGET, **files):
        (folder := tmp_path / f"target-{next(numbers)}").mkdir()
        for name, content in {"config": base | (changes or {}), **files}.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return write


def verdicts(report):
    return [item.verdict for item in report.engines.values()]


def test_an_mla_target_gives_a_llama_draft_a_backend_that_raises_on_blackwell(draft, target_with):
    target = target_with(DEEPSEEK | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.Config"}})
    verdict = draft.validate(target=target).engines["sglang"]
    assert verdict.verdict == "ok"
    assert ["Blackwell" in caveat and "trtllm_mla" in caveat for caveat in verdict.caveats] == [True]
    launch = launch_command(draft.folder, target, "sglang")
    assert launch.command.endswith(f"{BACKEND} --trust-remote-code")
    assert any("trusts remote code" in note for note in launch.notes)


def test_a_type_that_sglangs_transformers_lacks_needs_the_targets_code(draft, target_with):
    targets = (target_with({"model_type": name, "auto_map": {"AutoConfig": "a.B"}}) for name in ("internlm3", "llama"))
    commands = [launch_command(draft.save(), target, "sglang").command for target in targets]
    assert ["--trust-remote-code" in command for command in commands] == [True, False]


def test_a_dense_target_gives_an_mla_draft_a_backend_that_raises(draft, target_with):
    target = target_with()
    assert "trtllm_mha" in draft.mla().validate(target=target).engines["sglang"].caveats[0]
    assert BACKEND in launch_command(draft.folder, target, "sglang").command


def test_sparse_attention_fails_on_every_gpu_until_a_flag_mends_it(draft, target_with):
    target = target_with(SPARSE)
    verdict = draft.validate(target=target).engines["sglang"]
    assert (verdict.verdict, verdict.flags_mend, verdict.caveats) == ("fails", True, [])
    assert BACKEND in launch_command(draft.folder, target, "sglang").command


def test_gpt_oss_runs_in_bfloat16_although_its_config_names_no_type(draft, target_with):
    target = target_with(GPT_OSS)
    report = draft.validate(target=target)
    assert (verdicts(report), found(report, "warning")) == (["ok", "ok"], [])
    assert "--dtype" not in launch_command(draft.folder, target, "sglang").command


def test_a_target_takes_the_defaults_of_its_own_config_class(draft, target_with):
    text = {"model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 12}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    gemma = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    target = target_with(base=gemma | {"torch_dtype": "bfloat16"})
    report = draft.set(vocab_size=262_208).drop("t2d").validate(target=target)
    assert set(found(report, "error")) <= {"engine-verdict"}
    assert "131,072" in report.engines["sglang"].reasons[0]


@pytest.mark.parametrize(("model_type", "context"), [("llama", 2048), ("kimi_k2", 4096), ("qwen3", 32768)])
def test_an_absent_context_is_the_default_of_the_drafts_config_class(draft, target_with, model_type, context):
    draft.set(model_type=model_type).unset("max_position_embeddings")
    reports = (draft.validate(target=target_with({"max_position_embeddings": size})) for size in (context, context + 1))
    assert [report.engines["sglang"].verdict for report in reports] == ["ok", "fails"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("mla_fp8", ["fails", "ok"]),
        ("mla_without_query_rank", ["fails", "fails"]),
        ("mla_window", ["degrades", "degrades"]),
        ("mla_bias", ["degrades", "degrades"]),
        ("fp8", ["ok", "ok"]),
        ("fp8_fc_by_its_short_name", ["ok", "degrades"]),
        ("qwen_window_off", ["unknown", "unknown"]),
        ("post_norm", ["degrades", "degrades"]),
        ("llama4_narrower_mlp", ["degrades", "ok"]),
        ("n_predict", ["ok", "fails"]),
        ("logit_scale", ["degrades", "ok"]),
    ],
)
def test_forms_and_keys_that_the_engines_read_differently(tmp_path, target, case, expected):
    assert verdicts(validate(CASES[case].write(tmp_path / "draft"), target=target)) == expected


def test_rope_interleave_is_not_vouched_for(draft, target_with):
    assert "ok" not in verdicts(draft.mla().set(rope_interleave=False).validate(target=target_with(DEEPSEEK)))


def test_only_vllms_qwen3_class_sizes_fc_by_num_aux_layers(draft, target):
    assert draft.set(num_aux_layers=4).validate(target=target).engines["vllm"].verdict == "ok"
    draft.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms()
    assert draft.validate(target=target).engines["vllm"].verdict == "fails"


def test_launch_drafts_a_multiple_of_n_predict(draft, target):
    launch = launch_command(draft.set(n_predict=2).save(), target, "vllm", draft_tokens=5)
    assert '"num_speculative_tokens": 4' in launch.command
    assert any("drafts 4 tokens" in note for note in launch.notes)


def test_a_draft_may_state_its_quantisation_in_a_side_file(draft, target):
    settings = json.dumps({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head", "fc"]}})
    draft.fp8_layer().unset("quantization_config").then(lambda at: (at / "hf_quant_config.json").write_text(settings))
    for name in draft.layer_matrices():
        draft.put(name.replace("weight", "input_scale"), torch.ones(()))
    assert draft.validate(target=target).engines["vllm"].verdict == "ok"


@pytest.mark.parametrize(("algorithm", "is_quantised"), [("NVFP4", True), (None, False)])
def test_a_target_may_too(draft, target_with, algorithm, is_quantised):
    target = target_with(hf_quant_config={"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}})
    assert ("unquant" in launch_command(draft.save(), target, "sglang").command) == is_quantised


def test_a_rotation_is_found_in_the_targets_side_file(draft, target_with):
    rotation = {"optional": {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}}
    plain, rotated = (target_with(quant_model_description={"model_quant_type": "W8A8"} | x) for x in ({}, rotation))
    assert found(draft.validate(target=plain), "warning") == []
    assert ["rotat" in finding.message for finding in draft.validate(target=rotated).findings] == [True]
    assert "rotated basis" in launch_command(draft.folder, rotated, "vllm").notes[0]


def test_dynamic_rope_shortens_vllms_whole_server(draft, target_with):
    draft.set(max_position_embeddings=2048, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    report = draft.validate(target=target_with({"max_position_embeddings": 32768}))
    assert "limits the server to 4,096 positions" in report.engines["vllm"].caveats[0]
    assert found(report, "warning")


@pytest.mark.parametrize(("changes", "taps", "lost"), [(SPARSE, [2, 6, 12], 12), (DEEPSEEK, [0, 6, 9], 0)])
def test_some_classes_never_capture_the_first_or_the_last_state(draft, target_with, changes, taps, lost):
    verdict = draft.ids(top=taps).validate(target=target_with(changes)).engines["vllm"]
    assert (verdict.verdict, verdict.taps) == ("fails", [tap for tap in taps if tap != lost])


def test_sglang_captures_gemma_3_without_the_residual_stream_in_later_releases(draft, target_with):
    target = target_with({"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"})
    engines = draft.validate(target=target, engines=["sglang@0.5.16", "sglang@0.5.17"]).engines
    assert [engines[key].verdict for key in ("sglang@0.5.16", "sglang@0.5.17", "sglang")] == ["ok", *["degrades"] * 2]


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"model_type": "deepseek_ref"}, "fails"),
        ({"model_type": "deepseek_ref", "auto_map": {"AutoConfig": "a.B"}}, "ok"),
        ({"model_type": "kimi_k2"}, "ok"),
    ],
)
def test_vllm_needs_some_config_class_for_the_target(draft, target_with, changes, verdict):
    assert draft.validate(target=target_with(DEEPSEEK | changes)).engines["vllm"].verdict == verdict


def test_minimax_m3_has_default_taps_of_its_own_in_sglang(draft, target_with):
    target = target_with({"architectures": ["MiniMaxM3SparseForConditionalGeneration"]})
    assert draft.ids().validate(target=target).engines["sglang"].verdict == "unknown"


def test_tensorrt_llm_is_undecided_on_mlp_bias_and_on_a_drafts_code(draft, tmp_path, target):
    biased, remote = CASES["mlp_bias"].write(tmp_path / "biased"), draft.set(auto_map={"AutoConfig": "a.B"}).save()
    reports = (validate(folder, target=target, engines=["tensorrt-llm"]) for folder in (biased, remote))
    assert [report.engines["tensorrt-llm"].verdict for report in reports] == ["unknown", "unknown"]


def test_specforge_is_not_blamed_for_an_mla_draft_with_norm_output(draft, target_with):
    report = draft.mla().set(fc_norm=True, norm_output=True).fc_norms().validate(target=target_with(DEEPSEEK))
    assert found(report, "warning") == []


def test_advice_to_fix_the_ids_says_that_they_are_taken_on_trust(draft, target):
    (finding,) = draft.ids([3, 7, 9]).validate(target=target).findings
    assert "taken on trust: `eagle3-spec probe --diagnose` checks them" in finding.hint


def test_every_published_target_opens_and_few_are_unknown(reference_data, tmp_path):
    folders, unknown = sorted(path.parent for path in reference_data.glob("corpus/target-folders/*/config.json")), []
    (tmp_path / "draft.json").write_text(json.dumps(CONFIG))
    for folder in folders:
        engines = validate(tmp_path / "draft.json", target=folder).engines.values()
        unknown += [folder.name] * any("not known to capture" in text for item in engines for text in item.undecided)
        assert "vllm" in inspect_checkpoint(tmp_path / "draft.json", target=folder).launch
    assert len(folders) == 63
    assert len(unknown) <= 3, unknown
