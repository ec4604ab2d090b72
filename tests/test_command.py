"""`validate --command`: a user's own serving line, as people paste it."""

import json

import pytest
import torch
from drafts import found, validate
from engine_cases import CASES, write_target
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec import UsageError, launch_command
from eagle3_spec.engines import read_command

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
        "CUDA_VISIBLE_DEVICES=0,1 python3 -m sglang.launch_server \\\n  --model=TARGET --tp 2 \\ \r\n"
        "  --speculative-algo eagle3 --speculative-draft-model-path=DRAFT  # the draft's folder\n",
        f"$ export A=b; nohup /opt/bin/{VLLM} -tp 2 --port $PORT > log 2>&1 &",
        "vllm serve --trust-remote-code TARGET\n --speculative_config.method=eagle3\n --speculative_config.model DRAFT"
        " --speculative_config.num_speculative_tokens 2 --max-model-len 4k",
        f"python -m vllm.entrypoints.openai.api_server --model TARGET --speculative-config={SETTINGS}",
        f"docker run --gpus all vllm/vllm-openai:latest --model TARGET --speculative-config {SETTINGS}",
        f'docker run lmsysorg/sglang bash -c "{SGLANG}"',
        *(f"!{VLLM}", f"({VLLM}) &", f"`{VLLM}`"),
        "vllm serve TARGET -sc.method eagle3 -sc.model=DRAFT -sc.num-speculative-tokens 3",
        f"{SGLANG} --tp 8 --dp 8 --enable-dp-attention",
        f"{SGLANG} --speculative-adaptive --speculative-eagle-topk 1",
        f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 {VLLM} --max-model-len 16k",
    ],
)
def test_a_right_command_passes_however_it_is_written(check, line):
    report = check(line)
    assert (report.ok, found(report)) == (True, [])


@pytest.mark.parametrize(
    ("line", "verdict", "mend"),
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
        (f"{SGLANG} \\ --context-length 16384", "fails", "Set --context-length 8192"),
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
def test_a_wrong_command_gets_the_flag_to_change(check, line, verdict, mend):
    report = check(line)
    assert (report.engines[line.split()[0]].verdict, found(report, "error")) == (verdict, ["serving-command"])
    assert mend in report.findings[0].hint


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
        (SGLANG.replace("--model-path ", ""), "sglang@0.5.12", "target without --model-path"),
        (VLLM.replace("--speculative-config", "-sc"), "vllm@0.11.0", "-sc"),
        ("vllm serve TARGET --spec-method eagle3 --spec-model DRAFT --spec-tokens 3", "vllm@0.21.0", "--spec-method"),
    ],
)
def test_a_release_may_lack_a_flag(check, line, key, lacking):
    assert check(line).ok
    assert check(line, engines=[key]).engines[key].reasons[0].endswith(f"has no {lacking}")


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


def test_a_speculators_draft_names_its_own_target(draft, target, check):
    draft.speculators(norm_before_residual=False).config["speculators_config"]["verifier"]["name_or_path"] = str(target)
    assert check("vllm serve DRAFT").engines["vllm"].verdict == "ok"


def test_nothing_is_run_or_expanded(check, draft, target, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(target))
    report = check(f'{SGLANG} --dtype "$(touch {tmp_path}/ran)"; touch {tmp_path}/ran')
    assert (report.engines["sglang"].verdict, (tmp_path / "ran").exists()) == ("unknown", False)
    with pytest.raises(UsageError, match=r"variables are not expanded.+ --target"):
        check(SGLANG.replace("TARGET", "$MODEL"))
    line = SGLANG.replace("TARGET", "$MODEL").replace("DRAFT", "/on/another/machine")
    assert validate(draft.folder, target=target, command=line).ok


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no known engine"),
        ("ls -l", "no known engine"),
        (VLLM[:-1], "inside a quotation"),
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


WORDS = st.sampled_from([*SGLANG.split(), *VLLM.split(), "--tp", "-tp", "--config", "=", "\\", "\n", "$X", "[]", "0"])


@given(st.sampled_from(["sglang serve", "vllm serve"]), st.lists(WORDS | st.text(max_size=6), max_size=10))
def test_any_line_is_read_or_refused_in_words(start, words):
    try:
        assert read_command(" ".join([start, *words])).engine in ("sglang", "vllm")
    except UsageError as error:
        assert "quotation" in str(error) or "more than one server" in str(error)
