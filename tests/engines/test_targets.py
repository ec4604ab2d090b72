"""How verdicts and launch commands depend on the target. The expected values come from the engines' source code."""

import json
from itertools import count

import pytest

from eagle3_spec import inspect_checkpoint, launch_command
from testkit.drafts import CONFIG, found, validate
from testkit.engine_cases import TARGET, write_target

DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "kv_lora_rank": 16}
SPARSE = DEEPSEEK | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "index_topk": 2048}
GPT_OSS = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "torch_dtype": None}
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4"}}
BACKEND = "--speculative-draft-attention-backend triton"


@pytest.fixture
def target_with(tmp_path):
    """Return a function that writes a target without weights: a changed config, and other JSON files by name."""
    numbers = count()

    def write(changes=None, base=TARGET, **files):
        (folder := tmp_path / f"target-{next(numbers)}").mkdir()
        for name, content in {"config": base | (changes or {}), **files}.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return write


def verdicts(report):
    return [verdict.verdict for verdict in report.engines.values()]


def test_an_mla_target_gives_a_llama_draft_a_backend_that_crashes_on_blackwell(draft, target_with):
    target = target_with(DEEPSEEK | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.Config"}})
    verdict = draft.validate(target=target).engines["sglang"]
    assert verdict.verdict == "ok"
    assert ["Blackwell" in caveat and "trtllm_mla" in caveat for caveat in verdict.caveats] == [True]
    launch = launch_command(draft.folder, target, "sglang")
    assert launch.command.endswith(f"{BACKEND} --trust-remote-code")
    assert any("trusts remote code" in note for note in launch.notes)


def test_a_model_type_that_transformers_lacks_needs_remote_code(draft, target_with):
    targets = (target_with({"model_type": name, "auto_map": {"AutoConfig": "a.B"}}) for name in ("internlm3", "llama"))
    commands = [launch_command(draft.save(), target, "sglang").command for target in targets]
    assert ["--trust-remote-code" in command for command in commands] == [True, False]


def test_a_dense_target_gives_an_mla_draft_a_backend_that_crashes(draft, target_with):
    target = target_with()
    assert "trtllm_mha" in draft.mla().validate(target=target).engines["sglang"].caveats[0]
    assert BACKEND in launch_command(draft.folder, target, "sglang").command


def test_sparse_attention_fails_on_every_gpu_without_a_backend_flag(draft, target_with):
    target = target_with(SPARSE)
    verdict = draft.validate(target=target).engines["sglang"]
    assert (verdict.verdict, verdict.flags_mend, verdict.caveats) == ("fails", True, [])
    assert BACKEND in launch_command(draft.folder, target, "sglang").command


def test_gpt_oss_runs_in_bfloat16_although_its_config_has_no_dtype(draft, target_with):
    target = target_with(GPT_OSS)
    report = draft.validate(target=target)
    assert (verdicts(report), found(report, "warning")) == (["ok", "ok"], [])
    assert "--dtype" not in launch_command(draft.folder, target, "sglang").command


def test_a_target_gets_the_defaults_of_its_own_config_class(draft, target_with):
    text = {"model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 12}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    gemma = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    target = target_with(base=gemma | {"torch_dtype": "bfloat16"})
    report = draft.set(vocab_size=262_208).drop("t2d").validate(target=target)
    assert set(found(report, "error")) <= {"engine-verdict"}
    assert "131,072" in report.engines["sglang"].reasons[0]


@pytest.mark.parametrize(("model_type", "context"), [("llama", 2048), ("kimi_k2", 4096), ("qwen3", 32768)])
def test_the_drafts_context_length_defaults_by_model_type(draft, target_with, model_type, context):
    draft.set(model_type=model_type).unset("max_position_embeddings")
    reports = (draft.validate(target=target_with({"max_position_embeddings": size})) for size in (context, context + 1))
    assert [report.engines["sglang"].verdict for report in reports] == ["ok", "fails"]


def test_a_false_rope_interleave_is_never_ok(draft, target_with):
    assert "ok" not in verdicts(draft.mla().set(rope_interleave=False).validate(target=target_with(DEEPSEEK)))


@pytest.mark.parametrize(("algorithm", "is_quantised"), [("NVFP4", True), (None, False)])
def test_a_targets_quantisation_is_read_from_hf_quant_config(draft, target_with, algorithm, is_quantised):
    target = target_with(hf_quant_config={"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}})
    assert ("unquant" in launch_command(draft.save(), target, "sglang").command) == is_quantised


def test_a_rotated_target_is_recognised_from_quant_model_description(draft, target_with):
    rotation = {"optional": {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}}
    plain, rotated = (target_with(quant_model_description={"model_quant_type": "W8A8"} | x) for x in ({}, rotation))
    assert found(draft.validate(target=plain), "warning") == []
    assert ["rotat" in finding.message for finding in draft.validate(target=rotated).findings] == [True]
    assert "rotated basis" in launch_command(draft.folder, rotated, "vllm").notes[0]


def test_dynamic_rope_lowers_vllms_context_length(draft, target_with):
    draft.set(max_position_embeddings=2048, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    report = draft.validate(target=target_with({"max_position_embeddings": 32768}))
    assert "limits the server to 4,096 positions" in report.engines["vllm"].caveats[0]
    assert found(report, "warning")


@pytest.mark.parametrize(("changes", "taps", "skipped"), [(SPARSE, [2, 6, 12], 12), (DEEPSEEK, [0, 6, 9], 0)])
def test_some_classes_never_capture_the_first_or_the_last_state(draft, target_with, changes, taps, skipped):
    verdict = draft.ids(top=taps).validate(target=target_with(changes)).engines["vllm"]
    assert (verdict.verdict, verdict.taps) == ("fails", [tap for tap in taps if tap != skipped])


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
def test_vllm_needs_a_config_class_for_the_target(draft, target_with, changes, verdict):
    assert draft.validate(target=target_with(DEEPSEEK | changes)).engines["vllm"].verdict == verdict


def test_minimax_m3_has_different_default_taps_in_sglang(draft, target_with):
    target = target_with({"architectures": ["MiniMaxM3SparseForConditionalGeneration"]})
    assert draft.ids().validate(target=target).engines["sglang"].verdict == "unknown"


def test_an_mla_draft_with_norm_output_gets_no_warning(draft, target_with):
    report = draft.mla().set(fc_norm=True, norm_output=True).fc_norms().validate(target=target_with(DEEPSEEK))
    assert found(report, "warning") == []


def test_every_published_target_opens_and_few_are_unknown(reference_data, tmp_path):
    folders = sorted(path.parent for path in reference_data.glob("corpus/target-folders/*/config.json"))
    unknown = []
    (tmp_path / "draft.json").write_text(json.dumps(CONFIG))
    for folder in folders:
        engines = validate(tmp_path / "draft.json", target=folder).engines.values()
        if any("not known to capture" in reason for verdict in engines for reason in verdict.undecided):
            unknown.append(folder.name)
        assert "vllm" in inspect_checkpoint(tmp_path / "draft.json", target=folder).launch
    assert len(folders) == 63
    assert len(unknown) <= 3, unknown


@pytest.mark.parametrize(
    ("architecture", "ids", "taps"),
    [
        ("Qwen3ForCausalLM", [2, 6, 9], [3, 7, 10]),
        ("DeepseekV3ForCausalLM", [2, 6, 12], [2, 6, 12]),
        ("GptOssForCausalLM", [2, 6, 12], [2, 6, 12]),
        ("GptOssForCausalLM", [2, 6, 11], [3, 7, 12]),
        ("LlamaForCausalLM", [2, 6, 11], [3, 7]),
        ("MiniMaxM3SparseForConditionalGeneration", None, [3, 7, 10]),
    ],
)
def test_sglang_numbers_layers_by_the_targets_class(draft, tmp_path, architecture, ids, taps):
    target = write_target(tmp_path / "target", architectures=[architecture])
    assert draft.ids(ids).validate(target=target).engines["sglang"].taps == taps


@pytest.mark.parametrize(
    ("name", "expected"), [("Glm4MoeForCausalLM", ["ok", "fails"]), ("NewForCausalLM", ["unknown"] * 2)]
)
def test_the_targets_class_must_provide_aux_hidden_states(draft, tmp_path, name, expected):
    target = write_target(tmp_path / "target", architectures=[name])
    assert verdicts(draft.validate(target=target)) == expected
