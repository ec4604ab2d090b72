"""`validate --command`: reading the --config file of vLLM and SGLang."""

import re

import pytest

from testkit.drafts import validate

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
    paths = {"FILE": tmp_path / "a.yaml", "FOLDER": tmp_path, "DRAFT": draft.folder, "TARGET": target}

    def filled(template):
        return re.sub("|".join(paths), lambda match: str(paths[match[0]]), template)

    (tmp_path / "a.yaml").write_text(filled(text))
    report = validate(draft.save(), target=target, command=filled(line))
    assert report.engines["vllm" if "vllm" in line else "sglang"].verdict == verdict
    assert "SECRET" not in str(report) + report.model_dump_json()
