"""`validate --command`: the verdict under the flags of a user's own serving line."""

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

SGLANG = "sglang serve --model-path TARGET --speculative-algorithm EAGLE3 --speculative-draft-model-path DRAFT"
SETTINGS = """'{"method": "eagle3", "model": "DRAFT", "num_speculative_tokens": 3}'"""
VLLM = f"vllm serve TARGET --speculative-config {SETTINGS}"
CHAIN, TREE = (f"--speculative-num-steps 2 --speculative-eagle-topk {topk}" for topk in (1, 2))
LONGER = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"


@pytest.fixture
def check(draft, target):
    def run(line, target=target, **options):
        command = line.replace("DRAFT", str(draft.save())).replace("TARGET", str(target))
        return validate(None, command=command, **options)

    return run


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
def test_a_right_command_passes_however_it_is_written(check, line):
    report = check(line)
    assert (report.ok, found(report)) == (True, [])


@pytest.mark.parametrize(
    ("line", "verdict", "fix"),
    [
        (SGLANG.replace("EAGLE3", "EAGLE"), "degrades", "Set --speculative-algorithm EAGLE3"),
        (SGLANG.replace("--speculative-algorithm EAGLE3", ""), "degrades", "Set --speculative-algorithm EAGLE3"),
        (f"{SGLANG} --speculative-num-steps 3", "fails", "--speculative-eagle-topk"),
        (f"{SGLANG} --context-length 16384", "fails", "Set --context-length 8192"),
        (f"{SGLANG} --speculative-draft-window-size 32", "degrades", "Drop --speculative-draft-window-size"),
        (
            f"{SGLANG} {CHAIN} --attention-backend trtllm_mla",
            "fails",
            "Set --speculative-draft-attention-backend triton",
        ),
        (f"{SGLANG} --tp-size many", "fails", "Correct --tp-size"),
        (f"{SGLANG} \\ --context-length 1024", "fails", "Use a backslash only as the last character"),
        (f"{SGLANG} --tp 8 --dp 8 --enable-dp-attention", "fails", "Drop --enable-dp-attention"),
        (f"{SGLANG} --speculative-draft x", "fails", "Write the whole name"),
        (f"{SGLANG} --mem-fraction-statik 0.8", "fails", "Write --mem-fraction-static"),
        (f"{SGLANG} --trust-remote-code true", "fails", "Delete it"),
        (f"{SGLANG} --context-length 4K", "fails", "It may end in"),
        (f"{SGLANG} --quantization awq", "fails", "Set --speculative-draft-model-quantization unquant"),
        (f"{SGLANG} {CHAIN} --prefill-attention-backend trtllm_mla", "fails", "draft-attention-backend triton"),
        (f"{SGLANG} --lora-paths a=b --speculative-adaptive", "fails", "Drop --speculative-adaptive"),
        (SGLANG.replace("--model-path", "--model-pa"), "fails", "Do not abbreviate it"),
        (SGLANG.replace("-model-path DRAFT", "-modle-path DRAFT"), "fails", "Write --speculative-draft-model-path"),
        (f"{VLLM} \u2014tp 2", "fails", "Type hyphens. Write --tensor-parallel-size"),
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
        (f"{VLLM} --spec-tokens 5", "fails", "Drop --spec-tokens"),
        (VLLM.replace("3}", "2.5}"), "fails", "Correct --speculative-config.num_speculative_tokens"),
        (VLLM.replace("3}", '3, "metod": 1}'), "fails", "Did you mean method?"),
        (VLLM.replace("3}", '3, "tensor_parallel_size": 1}'), "fails", "Drop it"),
        (VLLM.replace("3}", '3, "subfolder": "a"}'), "fails", "Drop one of them"),
        (VLLM.replace('"method": "eagle3", ', ""), "fails", 'Set "method": "eagle3"'),
        (VLLM.replace('"eagle3"', '"eagle"'), "fails", 'Set "method": "eagle3"'),
        (VLLM.replace(', "num_speculative_tokens": 3', ""), "fails", 'Set "num_speculative_tokens"'),
    ],
)
def test_a_wrong_command_gets_the_flag_to_change(check, line, verdict, fix):
    report = check(line)
    assert (report.engines[line.split()[0]].verdict, found(report, "error")) == (verdict, ["serving-command"])
    assert fix in report.findings[0].hint


@pytest.mark.parametrize(
    ("change", "mended"),
    [
        (lambda d: d.set(max_position_embeddings=2048), f"{SGLANG} --context-length 2048"),
        (lambda d: d.set(max_position_embeddings=2048), f"{LONGER} {SGLANG}"),
        (lambda d: d.cast(torch.float16), f"{SGLANG} --dtype bfloat16"),
    ],
)
def test_the_verdict_is_under_the_commands_flags(draft, check, change, mended):
    change(draft)
    assert [check(line).engines["sglang"].verdict for line in (SGLANG, mended)] == ["fails", "ok"]


@pytest.mark.parametrize("engine", ["sglang", "vllm", "sglang@0.5.4"])
@pytest.mark.parametrize("case", ["good", "max_position_small", "fp16_weights", "n_predict"])
def test_what_launch_prints_passes(tmp_path, target, engine, case):
    command = launch_command(CASES[case].write(tmp_path / "it's a draft"), target, engine, tp=2).command
    assert validate(None, command=command, engines=[engine]).engines[engine].verdict == "ok"


@pytest.mark.parametrize(
    ("line", "key", "lacking"),
    [
        (SGLANG, "sglang@0.5.4", "`sglang serve`"),
        (SGLANG.replace("--model-path ", ""), "sglang@0.5.12", "the model as a positional argument"),
        (VLLM.replace("--speculative-config", "-sc"), "vllm@0.11.0", "-sc"),
        ("vllm serve TARGET --spec-method eagle3 --spec-model DRAFT --spec-tokens 3", "vllm@0.21.0", "--spec-method"),
    ],
)
def test_a_release_may_lack_a_flag(check, line, key, lacking):
    assert check(line).ok
    assert check(line, engines=[key]).engines[key].reasons[0].endswith(lacking)


def test_an_images_tag_names_the_release(check):
    assert check(f"docker run lmsysorg/sglang:v0.5.4-cu126 {SGLANG}").engines["sglang@0.5.4"].verdict == "fails"


@pytest.mark.parametrize(
    "rest", ["$EXTRA_ARGS", '"$@"', "--config a.yaml", """--json-model-override-args '{"rope_theta": 1}'"""]
)
def test_flags_out_of_sight_leave_it_open(draft, check, rest):
    draft.set(max_position_embeddings=2048)
    assert check(f"{SGLANG} {rest}").engines["sglang"].verdict == "unknown"


@pytest.mark.parametrize("key", ['"subfolder": "eagle3", ', ""])
def test_vllm_finds_a_draft_in_a_subfolder_of_the_target(draft, check, tmp_path, key):
    target = write_target(tmp_path / "target")
    draft.folder = target / "eagle3"
    assert check(VLLM.replace('"model": "DRAFT", ', key), target).engines["vllm"].verdict == "ok"


def test_the_split_is_the_commands_and_the_drafts_own_size_does_not_help(check):
    line = VLLM.replace("3}", '3, "draft_tensor_parallel_size": 1}')
    report = check(f"{line} --tensor-parallel-size 8")
    assert (report.engines["vllm"].verdict, report.findings[0].rule) == ("fails", "tensor-parallel")
    with pytest.raises(UsageError, match="--tp is 2, but the command splits over 4"):
        check(f"{VLLM} -tp 4", tp=2)


@pytest.mark.parametrize(("name", "verdict"), [("LlamaForCausalLM", "ok"), ("DeepseekV3ForCausalLM", "fails")])
def test_not_every_class_passes_its_states_between_pipeline_stages(check, tmp_path, name, verdict):
    target = write_target(tmp_path / "other", architectures=[name])
    assert check(f"{VLLM} --pipeline-parallel-size 2", target).engines["vllm"].verdict == verdict


def test_a_fault_on_some_gpus_is_a_warning(check, tmp_path):
    report = check(SGLANG, write_target(tmp_path / "mla", architectures=["DeepseekV3ForCausalLM"], kv_lora_rank=16))
    assert (report.ok, found(report, "warning")) == (True, ["serving-command"])
    assert "Blackwell" in report.findings[0].message


@pytest.mark.parametrize(("key", "verdict"), [("vllm@0.32.0", "ok"), ("vllm", "fails")])
def test_a_speculators_draft_names_its_own_target_but_new_releases_need_a_hub_id(draft, target, check, key, verdict):
    draft.speculators(norm_before_residual=False).config["speculators_config"]["verifier"]["name_or_path"] = str(target)
    assert check("vllm serve DRAFT", engines=[key]).engines[key].verdict == verdict


@pytest.mark.parametrize(
    ("model", "verdict"),
    [("/elsewhere/draft", "ok"), ("/elsewhere/draft -sc.num_speculative_tokens 5", "ok"), ("/x/Big-8B", "degrades")],
)
def test_a_speculators_draft_may_be_served_alone_from_another_machine(draft, target, model, verdict):
    draft.speculators(norm_before_residual=False).config["speculators_config"]["verifier"]["name_or_path"] = "a/Big-8B"
    for source in (draft.save(), draft.config):
        assert validate(source, target=target, command=f"vllm serve {model}").engines["vllm"].verdict == verdict


def test_a_flat_draft_cannot_be_served_alone(draft, target):
    assert not validate(draft.save(), target=target, command="vllm serve /elsewhere/draft").ok


def test_the_flags_that_were_not_judged_are_listed_by_name(check):
    report = check(
        VLLM.replace("3}", '3, "enforce_eager": true}') + " -tp 2 --port 9 --no_enable_prefix_caching --see 1"
    )
    names = ["--port", "--no-enable-prefix-caching", "--seed", "--speculative-config.enforce_eager"]
    assert (report.ok, report.engines["vllm"].unchecked_flags, report.engines["sglang"].unchecked_flags) == (
        True,
        names,
        [],
    )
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
def test_a_version_that_is_not_known_may_have_flags_that_are_not_known(check, line, version, verdict):
    key = f"{line.split()[0]}@{version}"
    assert check(line, engines=[key]).engines[key].verdict == verdict


OWN_BACKEND = VLLM.replace("3}", '3, "attention_backend": "FLASH_ATTN"}')


@pytest.mark.parametrize(
    ("line", "version", "verdict"),
    [
        (f"{VLLM} --attention-backend TRITON_MLA", "0.36.0", "fails"),
        (f"{VLLM} --attention-config.backend cutlass_mla", "0.36.0", "fails"),
        (f"{OWN_BACKEND} --attention-backend TRITON_MLA", "0.36.0", "ok"),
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
def test_a_llama_style_draft_inherits_from_an_mla_target_in_vllm(check, tmp_path, line, version, verdict):
    target = write_target(tmp_path / "mla", architectures=["DeepseekV3ForCausalLM"], kv_lora_rank=16)
    issues = [*check(line, target, engines=[f"vllm@{version}"]).engines.values()]
    judged = next(item for item in issues if item.version == version)
    reasons = {"fails": judged.reasons, "unknown": judged.undecided}
    assert [name for name, texts in reasons.items() if re.search("backend|cache|quantiz", " ".join(texts))] == (
        [] if verdict == "ok" else [verdict]
    )


@pytest.mark.parametrize(("version", "verdict"), [("0.5.5", "unknown"), ("0.5.18", "fails"), ("0.5.19", "ok")])
@pytest.mark.parametrize("flags", ["--enable-lora", "--lora-paths a=b"])
def test_lora_beside_a_draft_depends_on_the_release(check, flags, version, verdict):
    key = f"sglang@{version}"
    assert check(f"{SGLANG} {flags}", engines=[key]).engines[key].verdict == verdict


VLLM_FILE = "speculative-config:\n  method: eagle3\n  model: DRAFT\n  num_speculative_tokens: 3\n"
SGLANG_FILE = "speculative-algorithm: EAGLE3\nspeculative-draft-model-path: DRAFT\ntrust-remote-code: false\n"


@pytest.mark.parametrize(
    ("line", "text", "verdict"),
    [
        ("vllm serve TARGET --config FILE", VLLM_FILE, "ok"),
        ("vllm serve --config FILE", f"model: TARGET\n{VLLM_FILE}", "ok"),
        ("vllm serve TARGET --config FILE", f"{VLLM_FILE}max_model_len: 16384", "fails"),
        ("vllm serve TARGET --max-model-len 1k --config FILE", f"{VLLM_FILE}max_model_len: 16384", "ok"),
        ("vllm serve TARGET --config=FILE", VLLM_FILE, "degrades"),
        ("vllm serve TARGET --config FILE", f"{VLLM_FILE}prot: 1", "fails"),
        ("vllm serve TARGET --config FILE", f"{VLLM_FILE}api-key: [SECRET", "fails"),
        ("vllm serve TARGET --config FILE", f"{VLLM_FILE}api-key: SECRET\nport: SECRET", "fails"),
        ("vllm serve TARGET --config FILE", f"{VLLM_FILE}hf-token: [a, SECRET]", "fails"),
        ("vllm serve TARGET --config FILE", f"{VLLM_FILE}api-key: SECRET", "ok"),
        ("vllm serve TARGET --config FILE", "a: &a [1]\nb: [" + "*a, " * 99 + "]", "unknown"),
        ("vllm serve TARGET --config /absent/a.yaml", "", "unknown"),
        ("cd FOLDER && vllm serve TARGET --config a.yaml", VLLM_FILE, "ok"),
        ("docker run -v FOLDER:/etc/x vllm/vllm-openai TARGET --config /etc/x/a.yaml", VLLM_FILE, "ok"),
        ("sed -i s/3/4/ FILE; vllm serve TARGET --config FILE", VLLM_FILE, "unknown"),
        (f"cat > b.yaml <<EOF\n{VLLM_FILE}EOF\nvllm serve TARGET --config ./b.yaml", "", "ok"),
        ("sglang serve TARGET --config FILE", SGLANG_FILE, "ok"),
        ("sglang serve TARGET --speculative-algorithm EAGLE --config FILE", SGLANG_FILE, "degrades"),
        ("sglang serve TARGET --config FILE", SGLANG_FILE.replace("e-a", "e_a"), "fails"),
        ("python -m sglang.launch_server --config FILE", f"model-path: TARGET\n{SGLANG_FILE}", "ok"),
        ("sglang serve --config FILE", f"model-path: TARGET\n{SGLANG_FILE}", "fails"),
    ],
)
def test_a_config_file_is_read_as_the_engine_reads_it(draft, target, tmp_path, line, text, verdict):
    def filled(text):
        for name, value in {
            "FILE": "FOLDER/a.yaml",
            "FOLDER": tmp_path,
            "DRAFT": draft.folder,
            "TARGET": target,
        }.items():
            text = text.replace(name, str(value))
        return text

    (tmp_path / "a.yaml").write_text(filled(text))
    report = validate(draft.save(), target=target, command=filled(line))
    assert report.engines["vllm" if "vllm" in line else "sglang"].verdict == verdict
    assert "SECRET" not in str(report) + report.model_dump_json()


LLAMA = "llama-server -m target.gguf -md draft.gguf --spec-type draft-eagle3"
CONVERT = "python convert_hf_to_gguf.py d --outfile draft.gguf"
TRTLLM = """echo 'speculative_config: {decoding_type: Eagle3, max_draft_len: 3, speculative_model: d}' > a.yaml
trtllm-serve t --config a.yaml"""


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        (f"{LLAMA} --ctx_size 8192 -ngl -1 --no-webui", "ok"),
        ("LLAMA_ARG_SPEC_TYPE=draft-eagle3 ./bin/llama-server -m t.gguf -md d.gguf", "ok"),
        (f"{CONVERT} --target-model-dir t && {LLAMA}", "ok"),
        (f"{CONVERT} && {LLAMA}", "fails"),
        (f"{CONVERT} --target-dir t && {LLAMA}", "fails"),
        (f"{LLAMA} --draft-max 8", "fails"),
        (f"{LLAMA} --port=8080", "fails"),
        (LLAMA.replace("draft-eagle3", "eagle3"), "fails"),
        (LLAMA.replace("draft-eagle3", "draft-simple"), "degrades"),
        ("llama-server -hf a/b -hfd a/c", "unknown"),
        (f"{TRTLLM} --port 9 --tp_size=2", "ok"),
        (f"{TRTLLM} --tp-size 2", "unknown"),
        (TRTLLM.replace("Eagle3", "MTP"), "fails"),
        (TRTLLM.replace("d}", "d, eagle3_layers_to_capture: [0, 1, 2]}"), "degrades"),
        ("trtllm-serve t", "degrades"),
    ],
)
def test_llama_server_and_trtllm_serve_are_judged(draft, target, line, verdict):
    engine = "tensorrt-llm" if "trtllm" in line else "llama.cpp"
    source = draft.set(eagle_aux_hidden_state_layer_ids=[2, 6, 9], eagle_config={}).save()
    assert validate(source, target=target, command=line).engines[engine].verdict == verdict


@pytest.mark.parametrize("engine", ["llama.cpp", "tensorrt-llm"])
def test_the_steps_that_launch_prints_in_front_are_followed(draft, target, engine):
    draft.folder = draft.folder.with_name("it's 100% a\tdraft")
    source = draft.set(eagle_aux_hidden_state_layer_ids=[1, 4, 8], eagle_config={}).save()
    report = validate(None, command=launch_command(source, target, engine, tp=2).command)
    assert (report.source, report.target, report.engines[engine].verdict) == (str(source), str(target), "ok")


def test_nothing_is_run_or_expanded(check, draft, target, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(target))
    report = check(f'{SGLANG} --dtype "$(touch {tmp_path}/ran)"; touch {tmp_path}/ran')
    assert (report.engines["sglang"].verdict, (tmp_path / "ran").exists()) == ("unknown", False)
    with pytest.raises(CannotCheckError, match=r"variables are not expanded.+ --target"):
        check(SGLANG.replace("TARGET", "$MODEL"))
    line = SGLANG.replace("TARGET", "$MODEL").replace("DRAFT", "/on/another/machine")
    assert validate(draft.folder, target=target, command=line).ok


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no known engine"),
        ("ls -l", "no known engine"),
        (VLLM[:-1], "inside a quoted string"),
        ("vllm serve", "draft"),
        (f"{VLLM}\n{SGLANG}", "more than one server"),
        (VLLM.replace("DRAFT", "/absent"), "Give it as SOURCE"),
    ],
)
def test_what_is_no_serving_command_is_a_usage_error(cli, line, cause):
    status, _, err = cli("validate", "--command", line)
    assert (status, cause in err) == (2, True)


def test_the_command_line_gates_on_it(draft, target, cli):
    line = SGLANG.replace("DRAFT", str(draft.save())).replace("TARGET", str(target))
    assert cli("validate", "--command", line)[0] == 0
    status, out, _ = cli("validate", "--command", line.replace("EAGLE3", "EAGLE"), "--format=json")
    assert (status, json.loads(out)["findings"][0]["rule"]) == (1, "serving-command")


PIECES = r"""--tp -tp --config = \ $X [] 0 --model -O -sc.a.b -sc.a+ -- > <<E E "$@" $'\x' -md -sc null --set"""
WORDS = st.sampled_from([*SGLANG.split(), *VLLM.split(), *PIECES.split(), "\n"])
STARTS = ["sglang serve", "vllm serve", "llama-server", "trtllm-serve", "docker run", "ssh", "command:", "- ", "CMD"]


@given(st.sampled_from(STARTS), st.lists(WORDS | st.text(max_size=6), max_size=10))
def test_any_line_is_read_or_refused_in_words(start, words):
    try:
        command = read_command(" ".join([start, *words]))
    except (UsageError, CannotCheckError):
        return
    assert (bool(command.serving), bool(command.flags)) == (True, True)


@pytest.mark.parametrize(
    "line",
    [f"{SGLANG} --speculative-draft-load-format dummy", f"{SGLANG} --load-format dummy", f"{VLLM} --load-format dummy"],
)
def test_random_weights_are_not_the_draft(check, line):
    assert check(line).engines[line.split()[0]].verdict == "degrades"


def test_sglang_refuses_a_context_above_the_targets(draft, check):
    draft.set(max_position_embeddings=65536)
    (reason,) = check(f"{SGLANG} --context-length 16384").engines["sglang"].reasons
    assert reason == "SGLang refuses a --context-length above the target's 8,192"
    assert check(f"{LONGER} {SGLANG} --context-length 16384").ok


def test_a_command_that_serves_another_model_than_the_given_one_is_a_warning(draft, target, tmp_path):
    line = SGLANG.replace("DRAFT", str(draft.save()))
    other = write_target(tmp_path / "other", vocab_size=512)
    assert found(validate(draft.folder, target=target, command=line.replace("TARGET", str(target)))) == []
    report = validate(draft.folder, target=target, command=line.replace("TARGET", str(other)))
    assert found(report, "warning") == ["serving-command"]


def test_compose_may_merge_its_environment_from_an_anchor(check):
    variable = LONGER.replace("=", ": ")
    service = f"    image: lmsysorg/sglang\n    command: {SGLANG} --context-length 16384\n"
    text = f"x-env: &env\n  {variable}\nservices:\n  s:\n{service}"
    assert (check(text).ok, check(f"{text}    environment:\n      <<: [*env]\n").ok) == (False, True)


def test_a_key_that_is_joined_to_its_flag_is_not_printed(check):
    report = check(f"{VLLM} --api-key\\\nsk-secretabc")
    assert (report.ok, "secretabc" in report.model_dump_json()) == (False, False)


def test_a_misspelt_flag_fails_even_with_an_unsupported_draft(draft, check):
    draft.set(architectures=["MyEagle3"])
    assert found(check(f"{VLLM} --max-modle-len 10"), "error") == ["serving-command"]


def test_a_misspelt_key_of_tensorrt_llm_is_not_passed(check):
    section = "{decoding_type: Eagle3, max_draft_len: 3, speculative_model: DRAFT, eagle3_layer_to_capture: [1, 5, 8]}"
    report = check(f"echo 'speculative_config: {section}' > a.yaml && trtllm-serve TARGET --config a.yaml")
    assert "may be misspelt" in report.engines["tensorrt-llm"].undecided[0]
