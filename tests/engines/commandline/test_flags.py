"""`validate --command`: the verdict and the hints for the flags in a serving command."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec import CannotCheckError, UsageError, launch_command
from eagle3_spec.engines.read_command import read_command
from testkit.drafts import found, validate
from testkit.engine_cases import CASES, write_target
from tests.engines.commandline import LONGER, SETTINGS, SGLANG, VLLM

CHAIN, TREE = (f"--speculative-num-steps 2 --speculative-eagle-topk {topk}" for topk in (1, 2))


@pytest.mark.parametrize(
    "line",
    [
        SGLANG,
        VLLM,
        "CUDA_VISIBLE_DEVICES=0,1 python3 -m sglang.launch_server \\\n  --model=TARGET --tp 2 \\\r\n"
        "  --speculative-algo eagle3 --speculative-draft-model-path=DRAFT  # the draft's folder\n",
        f"$ export A=b; nohup /opt/bin/{VLLM} -tp 2 --port $PORT > log 2>&1 &",
        "vllm serve --trust-remote-code TARGET --speculative_config.method=eagle3 --speculative_config.model DRAFT"
        " --speculative_config.num_speculative_tokens 2 --max-model-len 4k",
        f"python -m vllm.entrypoints.openai.api_server --model TARGET --speculative-config={SETTINGS}",
        f"docker run --gpus all vllm/vllm-openai:latest --model TARGET --speculative-config {SETTINGS}",
        f'docker run lmsysorg/sglang bash -c "{SGLANG}"',
        *(f"!{VLLM}", f"({VLLM}) &", f"`{VLLM}`"),
        "vllm serve TARGET -sc.method eagle3 -sc.model=DRAFT -sc.num-speculative-tokens 3",
        f"{SGLANG} --tp 8 --attn-dp-size 8",
        f"{SGLANG} --speculative-adaptive --speculative-eagle-topk 1",
        f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 {VLLM} --max-model-len 16k",
    ],
)
def test_a_correct_command_passes_however_it_is_written(check, line):
    report = check(line)
    assert (report.ok, found(report)) == (True, [])


@pytest.mark.parametrize(
    ("line", "verdict", "fix"),
    [
        (SGLANG.replace("EAGLE3", "EAGLE"), "degrades", "Set --speculative-algorithm EAGLE3"),
        (SGLANG.replace("--speculative-algorithm EAGLE3", ""), "degrades", "Set --speculative-algorithm EAGLE3"),
        (f"{SGLANG} --speculative-num-steps 3", "fails", "--speculative-eagle-topk"),
        (f"{SGLANG} --context-length 16384", "fails", "Set --context-length 8192"),
        (f"{SGLANG} --speculative-draft-window-size 32", "degrades", "Remove --speculative-draft-window-size"),
        (
            f"{SGLANG} {CHAIN} --attention-backend trtllm_mla",
            "fails",
            "Set --speculative-draft-attention-backend triton",
        ),
        (f"{SGLANG} --tp-size many", "fails", "Correct --tp-size"),
        (f"{SGLANG} \\ --context-length 1024", "fails", "Use a backslash only as the last character"),
        (f"{SGLANG} --tp 8 --dp 8 --enable-dp-attention", "fails", "Remove --enable-dp-attention"),
        (f"{SGLANG} --speculative-draft x", "fails", "Write the flag's full name"),
        (f"{SGLANG} --mem-fraction-statik 0.8", "fails", "Write --mem-fraction-static"),
        (f"{SGLANG} --trust-remote-code true", "fails", "Otherwise delete it"),
        (f"{SGLANG} --context-length 4K", "fails", "The number may end in"),
        (f"{SGLANG} --quantization awq", "fails", "Set --speculative-draft-model-quantization unquant"),
        (f"{SGLANG} {CHAIN} --prefill-attention-backend trtllm_mla", "fails", "draft-attention-backend triton"),
        (f"{SGLANG} --lora-paths a=b --speculative-adaptive", "fails", "Remove --speculative-adaptive"),
        (SGLANG.replace("--model-path", "--model-pa"), "fails", "Do not abbreviate it"),
        (SGLANG.replace("-model-path DRAFT", "-modle-path DRAFT"), "fails", "Write --speculative-draft-model-path"),
        (f"{VLLM} \u2014tp 2", "fails", "Replace the dash with plain hyphens. Write --tensor-parallel-size"),
        (f"{VLLM} -cc.pass_config.fuse_norm_quan true", "fails", "Did you mean pass_config.fuse_norm_quant?"),
        (f"{VLLM} --gpu-memory-utilization", "fails", "Add the value"),
        (f"{VLLM} --kv-cache-dtype fp9", "fails", "Did you mean fp8?"),
        (f"{VLLM} --kv-cache-dtype fp8_ds_mla", "fails", 'Set "kv_cache_dtype": "auto"'),
        (f"{VLLM} --attention-backend flash_atn", "fails", "Did you mean FLASH_ATTN?"),
        (f"{VLLM} --attention-backend FLEX_ATTENTION --kv-cache-dtype fp8", "fails", 'Set "kv_cache_dtype": "auto"'),
        (f"{VLLM} --enable-lora --max-num-seqs 64 --max-num-batched-tokens 128", "fails", "to at least 256"),
        (VLLM.replace("-config", "-confg"), "fails", "Write --speculative-config"),
        (SGLANG.replace("EAGLE3", "EAGLE-3"), "fails", "Set --speculative-algorithm EAGLE3"),
        (SGLANG.replace("speculative-algorithm", "speculative_algorithm"), "fails", "Write --speculative-algorithm"),
        (f"{SGLANG} --max-model-len 1024", "fails", "Write --context-length"),
        (f"{SGLANG} --dtype bf16", "fails", "Set --dtype to auto, bfloat16"),
        (f"{SGLANG} --attention-backend trtllm_mha", "fails", "Set --speculative-eagle-topk 1"),
        (f"{SGLANG} {TREE} --speculative-num-draft-tokens 8", "fails", "to at most 7"),
        (f"{VLLM} --tp 2", "fails", "Write --tensor-parallel-size"),
        (f"{VLLM} --max-model-len 16384", "fails", "Lower --max-model-len"),
        (f"{VLLM} --spec-tokens 5", "fails", "Remove --spec-tokens"),
        (VLLM.replace("3}", "2.5}"), "fails", "Correct --speculative-config.num_speculative_tokens"),
        (VLLM.replace("3}", '3, "metod": 1}'), "fails", "Did you mean method?"),
        (VLLM.replace("3}", '3, "tensor_parallel_size": 1}'), "fails", "Remove that key"),
        (VLLM.replace("3}", '3, "subfolder": "a"}'), "fails", "Remove one of the two keys"),
        (VLLM.replace('"method": "eagle3", ', ""), "fails", 'Set "method": "eagle3"'),
        (VLLM.replace('"eagle3"', '"eagle"'), "fails", 'Set "method": "eagle3"'),
        (VLLM.replace(', "num_speculative_tokens": 3', ""), "fails", 'Set "num_speculative_tokens"'),
    ],
)
def test_a_wrong_command_gets_a_hint_that_names_the_flag_to_change(check, line, verdict, fix):
    report = check(line)
    assert (report.engines[line.split()[0]].verdict, found(report, "error")) == (verdict, ["serving-command"])
    assert fix in report.findings[0].hint


@pytest.mark.parametrize(
    ("change", "fixed_command"),
    [
        (lambda d: d.set(max_position_embeddings=2048), f"{SGLANG} --context-length 2048"),
        (lambda d: d.set(max_position_embeddings=2048), f"{LONGER} {SGLANG}"),
        (lambda d: d.cast(torch.float16), f"{SGLANG} --dtype bfloat16"),
    ],
)
def test_a_flag_in_the_command_can_fix_the_verdict(draft, check, change, fixed_command):
    change(draft)
    assert [check(line).engines["sglang"].verdict for line in (SGLANG, fixed_command)] == ["fails", "ok"]


@pytest.mark.parametrize("engine", ["sglang", "vllm", "sglang@0.5.4"])
@pytest.mark.parametrize("case", ["good", "max_position_small", "fp16_weights", "n_predict"])
def test_the_command_that_launch_prints_passes(tmp_path, target, engine, case):
    command = launch_command(CASES[case].write(tmp_path / "it's a draft"), target, engine, tp=2).command
    assert validate(None, command=command, engines=[engine]).engines[engine].verdict == "ok"


@pytest.mark.parametrize(
    ("line", "key", "missing"),
    [
        (SGLANG, "sglang@0.5.4", "`sglang serve`"),
        (SGLANG.replace("--model-path ", ""), "sglang@0.5.12", "the model as a positional argument"),
        (VLLM.replace("--speculative-config", "-sc"), "vllm@0.11.0", "-sc"),
        ("vllm serve TARGET --spec-method eagle3 --spec-model DRAFT --spec-tokens 3", "vllm@0.21.0", "--spec-method"),
    ],
)
def test_an_old_release_rejects_a_newer_flag(check, line, key, missing):
    assert check(line).ok
    assert check(line, engines=[key]).engines[key].reasons[0].endswith(missing)


def test_the_image_tag_selects_the_release(check):
    assert check(f"docker run lmsysorg/sglang:v0.5.4-cu126 {SGLANG}").engines["sglang@0.5.4"].verdict == "fails"


@pytest.mark.parametrize(
    "rest", ["$EXTRA_ARGS", '"$@"', "--config a.yaml", """--json-model-override-args '{"rope_theta": 1}'"""]
)
def test_the_verdict_is_unknown_if_a_variable_or_file_may_set_the_missing_flag(draft, check, rest):
    draft.set(max_position_embeddings=2048)
    assert check(f"{SGLANG} {rest}").engines["sglang"].verdict == "unknown"


def test_the_draft_uses_the_commands_tp_size_despite_draft_tensor_parallel_size(check):
    line = VLLM.replace("3}", '3, "draft_tensor_parallel_size": 1}')
    report = check(f"{line} --tensor-parallel-size 8")
    assert (report.engines["vllm"].verdict, report.findings[0].rule) == ("fails", "tensor-parallel")
    with pytest.raises(UsageError, match="--tp is 2, but the command splits the draft over 4"):
        check(f"{VLLM} -tp 4", tp=2)


@pytest.mark.parametrize(("name", "verdict"), [("LlamaForCausalLM", "ok"), ("DeepseekV3ForCausalLM", "fails")])
def test_only_some_target_classes_support_pipeline_parallelism(check, tmp_path, name, verdict):
    target = write_target(tmp_path / "other", architectures=[name])
    assert check(f"{VLLM} --pipeline-parallel-size 2", target).engines["vllm"].verdict == verdict


def test_a_problem_on_only_some_gpus_is_a_warning(check, tmp_path):
    report = check(SGLANG, write_target(tmp_path / "mla", architectures=["DeepseekV3ForCausalLM"], kv_lora_rank=16))
    assert (report.ok, found(report, "warning")) == (True, ["serving-command"])
    assert "Blackwell" in report.findings[0].message


def test_unchecked_flags_are_listed_by_name(check):
    report = check(
        VLLM.replace("3}", '3, "enforce_eager": true}') + " -tp 2 --port 9 --no_enable_prefix_caching --see 1"
    )
    names = ["--port", "--no-enable-prefix-caching", "--seed", "--speculative-config.enforce_eager"]
    assert report.ok
    assert report.engines["vllm"].unchecked_flags == names
    assert report.engines["sglang"].unchecked_flags == []
    assert all(name in str(report) for name in names)


@pytest.mark.parametrize(
    ("line", "version", "verdict"),
    [
        (f"{VLLM} --brand-new-flag 1", "99.0", "unknown"),
        (f"{VLLM} --kv-cache-dtype fp2", "99.0", "unknown"),
        (VLLM.replace("3}", '3, "brand_new": 1}'), "99.0", "unknown"),
        (f"{SGLANG} --brand-new-flag", "99.0", "unknown"),
        (f"{VLLM} stray", "99.0", "fails"),
        (f"{VLLM} --port 1", "99.0", "ok"),
        (f"{VLLM} --brand-new-flag", "0.35.1", "fails"),
        (f"{VLLM} --enable-prefill-hold", "0.35.1", "unknown"),
        (VLLM.replace("3}", '3, "draft_temperature_scale": 0}'), "0.35.1", "unknown"),
    ],
)
def test_an_unknown_version_may_accept_unknown_flags(check, line, version, verdict):
    key = f"{line.split()[0]}@{version}"
    assert check(line, engines=[key]).engines[key].verdict == verdict


WITH_DRAFT_BACKEND = VLLM.replace("3}", '3, "attention_backend": "FLASH_ATTN"}')


@pytest.mark.parametrize(
    ("line", "version", "verdict"),
    [
        (f"{VLLM} --attention-backend TRITON_MLA", "0.36.0", "fails"),
        (f"{VLLM} --attention-config.backend cutlass_mla", "0.36.0", "fails"),
        (f"{WITH_DRAFT_BACKEND} --attention-backend TRITON_MLA", "0.36.0", "ok"),
        (f"{VLLM} --attention-backend TRITON_MLA", "0.19.0", "fails"),
        (f"{VLLM} --attention-backend TRITON_MLA", "0.21.0", "ok"),
        (f"{VLLM} --attention-backend TRITON_MLA", "0.26.0", "ok"),
        (f"{VLLM} --attention-backend TRITON_MLA", "0.31.0", "unknown"),
        (f"VLLM_USE_V2_MODEL_RUNNER=1 {VLLM} --attention-backend TRITON_MLA", "0.31.0", "fails"),
        (f"VLLM_ATTENTION_BACKEND=TRITON_MLA {VLLM}", "0.14.0", "fails"),
        (f"VLLM_ATTENTION_BACKEND=TRITON_MLA {VLLM}", "0.36.0", "ok"),
        (f"{VLLM} --kv-cache-dtype fp8 --quantization awq", "0.36.0", "ok"),
        (VLLM.replace("3}", '3, "quantization": "awq"}'), "0.36.0", "unknown"),
    ],
)
def test_a_llama_draft_can_inherit_the_backend_of_an_mla_target_in_vllm(check, tmp_path, line, version, verdict):
    target = write_target(tmp_path / "mla", architectures=["DeepseekV3ForCausalLM"], kv_lora_rank=16)
    results = check(line, target, engines=[f"vllm@{version}"]).engines.values()
    result = next(result for result in results if result.version == version)
    reasons = {"fails": result.reasons, "unknown": result.undecided}
    assert [name for name, texts in reasons.items() if re.search("backend|cache|quantiz", " ".join(texts))] == (
        [] if verdict == "ok" else [verdict]
    )


@pytest.mark.parametrize(("version", "verdict"), [("0.5.5", "unknown"), ("0.5.18", "fails"), ("0.5.19", "ok")])
@pytest.mark.parametrize("flags", ["--enable-lora", "--lora-paths a=b"])
def test_lora_support_with_a_draft_depends_on_the_release(check, flags, version, verdict):
    key = f"sglang@{version}"
    assert check(f"{SGLANG} {flags}", engines=[key]).engines[key].verdict == verdict


def test_the_exit_status_follows_the_verdict(draft, target, cli):
    line = SGLANG.replace("DRAFT", str(draft.save())).replace("TARGET", str(target))
    assert cli("validate", "--command", line)[0] == 0
    status, out, _ = cli("validate", "--command", line.replace("EAGLE3", "EAGLE"), "--format=json")
    assert (status, json.loads(out)["findings"][0]["rule"]) == (1, "serving-command")


PIECES = r"""--tp -tp --config = \ $X [] 0 --model -O -sc.a.b -sc.a+ -- > <<E E "$@" $'\x' -md -sc null --set"""
WORDS = st.sampled_from([*SGLANG.split(), *VLLM.split(), *PIECES.split(), "\n"])
STARTS = ["sglang serve", "vllm serve", "llama-server", "trtllm-serve", "docker run", "ssh", "command:", "- ", "CMD"]


@given(st.sampled_from(STARTS), st.lists(WORDS | st.text(max_size=6), max_size=10))
def test_random_text_is_either_read_or_rejected_with_a_message(start, words):
    try:
        command = read_command(" ".join([start, *words]))
    except (UsageError, CannotCheckError):
        return
    assert (bool(command.serving), bool(command.flags)) == (True, True)


@pytest.mark.parametrize(
    "line",
    [f"{SGLANG} --speculative-draft-load-format dummy", f"{SGLANG} --load-format dummy", f"{VLLM} --load-format dummy"],
)
def test_load_format_dummy_degrades_the_draft(check, line):
    assert check(line).engines[line.split()[0]].verdict == "degrades"


def test_sglang_rejects_a_context_longer_than_the_targets(draft, check):
    draft.set(max_position_embeddings=65536)
    (reason,) = check(f"{SGLANG} --context-length 16384").engines["sglang"].reasons
    assert reason == "SGLang rejects a --context-length above the target's context length of 8,192"
    assert check(f"{LONGER} {SGLANG} --context-length 16384").ok


def test_compose_may_merge_its_environment_from_an_anchor(check):
    variable = LONGER.replace("=", ": ")
    service = f"    image: lmsysorg/sglang\n    command: {SGLANG} --context-length 16384\n"
    text = f"x-env: &env\n  {variable}\nservices:\n  s:\n{service}"
    assert (check(text).ok, check(f"{text}    environment:\n      <<: [*env]\n").ok) == (False, True)


def test_an_api_key_that_is_joined_to_its_flag_is_not_printed(check):
    report = check(f"{VLLM} --api-key\\\nsk-secretabc")
    assert (report.ok, "secretabc" in report.model_dump_json()) == (False, False)


def test_a_misspelt_flag_fails_even_with_an_unsupported_draft(draft, check):
    draft.set(architectures=["MyEagle3"])
    assert found(check(f"{VLLM} --max-modle-len 10"), "error") == ["serving-command"]
