"""`validate --command`: commands for llama-server and trtllm-serve."""

import pytest

from eagle3_spec import launch_command
from testkit.drafts import validate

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
def test_llama_server_and_trtllm_serve_are_checked(draft, target, line, verdict):
    engine = "tensorrt-llm" if "trtllm" in line else "llama.cpp"
    source = draft.set(eagle_aux_hidden_state_layer_ids=[2, 6, 9], eagle_config={}).save()
    assert validate(source, target=target, command=line).engines[engine].verdict == verdict


@pytest.mark.parametrize("engine", ["llama.cpp", "tensorrt-llm"])
def test_the_preparation_steps_that_launch_prints_are_understood(draft, target, engine):
    draft.folder = draft.folder.with_name("it's 100% a\tdraft")
    source = draft.set(eagle_aux_hidden_state_layer_ids=[1, 4, 8], eagle_config={}).save()
    report = validate(None, command=launch_command(source, target, engine, tp=2).command)
    assert (report.source, report.target, report.engines[engine].verdict) == (str(source), str(target), "ok")


def test_a_misspelt_tensorrt_llm_key_makes_the_verdict_unknown(check):
    section = "{decoding_type: Eagle3, max_draft_len: 3, speculative_model: DRAFT, eagle3_layer_to_capture: [1, 5, 8]}"
    report = check(f"echo 'speculative_config: {section}' > a.yaml && trtllm-serve TARGET --config a.yaml")
    assert "may be misspelt" in report.engines["tensorrt-llm"].undecided[0]
