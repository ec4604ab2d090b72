"""`validate` checks a draft's model card, without fetching, opening or running anything that the card names."""

import json
import socket

import pytest

from testkit.drafts import validate
from testkit.engine_cases import write_target

SGLANG = "python -m sglang.launch_server --model-path org/Big-8B --speculative-algorithm EAGLE3"
SGLANG += " --speculative-draft-model-path me/draft"
SPECULATIVE = json.dumps({"method": "eagle3", "model": "me/draft", "num_speculative_tokens": 3})
VLLM = f"vllm serve org/Big-8B --speculative-config '{SPECULATIVE}'"


def card(base_model="org/Big-8B", *commands):
    blocks = "".join(f"\nRun this:\n\n```bash\n{command}\n```\n" for command in commands)
    return f"---\nlicense: mit\nbase_model: {base_model}\n---\n# Draft\n{blocks}"


@pytest.fixture
def check(draft, monkeypatch):
    """Return a function that validates the draft with this card, and returns the report and the card's findings."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the card must not cause a request"))

    def check(text, name="README.md", **options):
        (draft.save() / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        report = validate(draft.folder, depth="structure", **options)
        return report, [finding for finding in report.findings if finding.rule.startswith("card-")]

    return check


def test_without_a_target_the_base_model_is_suggested(check):
    report, findings = check(card())
    assert (report.ok, findings, report.suggested_target) == (True, [], "org/Big-8B")
    assert "Add --target org/Big-8B" in str(report)
    assert check(card('"x; rm -rf /"'))[0].suggested_target is None


@pytest.mark.parametrize(
    ("folder", "base_model", "outcome"),
    [
        (f"models--org--Big-8B/snapshots/{'a' * 40}", "ORG/big-8b", "passes"),
        (f"models--org--Big-8B/snapshots/{'a' * 40}", "[org/other, org/Big-8B]", "passes"),
        (f"models--org--Big-8B/snapshots/{'a' * 40}", "org/Big-8B-Instruct", "warns"),
        ("Big-8B", "org/Big-8B", "passes"),
        ("org--Big-8B", "org/Big-8B", "passes"),
        ("target", "org/target", "passes"),
        ("Qwen3-8B", "meta-llama/Llama-3.1-8B-Instruct", "warns"),
        ("Kimi-K2-Instruct", "moonshotai/Kimi-K2.5", "warns"),
        ("gpt-oss-20b", "openai/gpt-oss-120b", "warns"),
        ("llama-8b", "meta-llama/Llama-3.1-8B-Instruct", "skips"),
        ("Kimi-K2.5-copy", "moonshotai/Kimi-K2.5", "skips"),
        ("k25-int4", "moonshotai/Kimi-K2.5", "skips"),
        ("target", "org/Big-8B", "skips"),
        ("target", "/data/models/target", "warns"),
    ],
)
def test_the_base_model_is_compared_with_the_target(check, tmp_path, folder, base_model, outcome):
    report, findings = check(card(base_model), target=write_target(tmp_path / folder))
    expected = [("card-base-model", "warning", "README.md", 3)] if outcome == "warns" else []
    assert [(finding.rule, finding.severity, finding.file, finding.line) for finding in findings] == expected
    assert (report.ok, "card-base-model" in report.passed) == (True, outcome == "passes")


@pytest.mark.parametrize(
    "command",
    [
        SGLANG,
        VLLM,
        f"$ {VLLM}",
        f"# SGLang\n{SGLANG} &\n# vLLM\n{VLLM}",
        SGLANG.replace(" --", " \\\n  --"),
        "vllm serve org/Big-8B",
        "pip install vllm sglang",
        """vllm serve org/Big-8B --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
        SGLANG.replace("org/Big-8B", "<your-target>"),
        f"{SGLANG} --tp $GPUS",
        f"{SGLANG} ...",
        "llama-server -m big.gguf -md draft.gguf",
        f"{SGLANG.replace('Big-8B', 'Big-8B-FP8')} --tp 7",
    ],
)
def test_a_command_that_is_not_known_to_fail_gets_no_warning(check, target, command):
    assert check(card("org/Big-8B", command), target=target)[1] == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (SGLANG.replace("EAGLE3", "EAGLE"), "EAGLE"),
        (f"{SGLANG} --tp 3", "3"),
        (f"{SGLANG} --no-such-flag", "--no-such-flag"),
        (SGLANG.replace(" --speculative-draft", "\n  --speculative-draft"), "line 16 does not end with a backslash"),
        (VLLM.removesuffix("'"), "unclosed quote"),
        ("vllm serve me/Big-8B-eagle3", "draft"),
        (VLLM.replace('"eagle3"', '"eagle"'), "eagle"),
        (VLLM.replace("}'", "'"), "JSON"),
        ("vllm serve org/Big-8B --speculative-model me/draft-eagle3 --num-speculative-tokens 3", "--speculative-model"),
        ("vllm serve org/Big-8B --speculative-model me/draft --num-speculative-tokens 3", "--speculative-model"),
    ],
)
def test_a_command_that_would_fail_is_a_warning(check, target, command, words):
    report, (finding,) = check(card("org/Big-8B", VLLM, command), target=target)
    assert (report.ok, finding.rule, finding.severity, finding.line) == (True, "card-command", "warning", 15)
    assert words in finding.message + finding.hint
    assert not validate(report.folder, target=target, fail_on="warning").ok


def test_a_card_with_commands_only_for_an_unrelated_target_is_a_warning(check):
    other = VLLM.replace("org/Big-8B", "Qwen/Qwen3-32B")
    assert "serves Qwen/Qwen3-32B, but the draft is for org/Big-8B" in check(card("org/Big-8B", other))[1][0].message
    assert check(card("org/Big-8B", other, VLLM))[1] == []


def test_a_speculators_draft_may_be_the_only_model_in_a_vllm_command(check, draft, target):
    draft.speculators(norm_before_residual=False)
    report, findings = check(card("org/target", "vllm serve me/target-speculator.eagle3"), target=target)
    assert (findings, "card-command" in report.passed) == ([], True)


def test_a_missing_flag_that_this_draft_needs_is_a_warning(check, tmp_path):
    target = write_target(tmp_path / "target", torch_dtype="float16")
    assert "--dtype" in check(card("org/Big-8B", SGLANG), target=target)[1][0].hint
    assert check(card("org/Big-8B", f"{SGLANG} --dtype float16"), target=target)[1] == []


def test_a_file_that_a_command_names_is_not_opened(check, target, tmp_path):
    (tmp_path / "private.yaml").write_text("secret-flag: 1\n")
    report, findings = check(card("org/Big-8B", f"{VLLM} --config {tmp_path}/private.yaml"), target=target)
    assert (findings, "secret" in report.model_dump_json(), "card-command" in report.passed) == ([], False, False)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("```bash", "~~~").replace("```", "~~~").encode(),
        lambda text: text.replace("```bash", "```Shell").encode(),
    ],
)
@pytest.mark.parametrize("name", ["README.md", "readme.md"])
def test_a_card_as_people_save_it_gives_the_same_findings(check, tmp_path, resave, name):
    text = card("org/Other-1B", f"{SGLANG} --no-such-flag")
    _, findings = check(resave(text), name, target=write_target(tmp_path / "Big-8B"))
    assert [(finding.rule, finding.line) for finding in findings] == [("card-base-model", 3), ("card-command", 9)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (card("[unclosed"), "not valid YAML at line"),
        (card("{a: b}"), "neither"),
        (card().encode("utf-16"), "not UTF-8"),
        ("x" * 1_000_001, "larger than"),
        (card("[" * 5000), "not valid YAML"),
    ],
    ids=["yaml", "mapping", "utf-16", "large", "deep"],
)
def test_a_card_that_cannot_be_read_is_a_warning(check, content, words):
    report, (finding,) = check(content)
    assert (report.ok, finding.rule, words in finding.message) == (True, "card-syntax", True)


@pytest.mark.parametrize(
    "text",
    ["", "# Only a title", "---\n---\n", "---\nbase_model:\n---", "---\nbase_model: !!python/name:os.system\n---"],
)
def test_a_card_without_facts_gives_no_finding(check, target, text):
    assert check(text, target=target)[1] == []
