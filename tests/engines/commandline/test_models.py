"""`validate --command`: finding the draft and the target that a command serves."""

import json

import pytest

from eagle3_spec import CannotCheckError
from testkit.drafts import found, validate
from testkit.engine_cases import write_target
from tests.engines.commandline import SGLANG, VLLM


@pytest.mark.parametrize("key", ['"subfolder": "eagle3", ', ""])
def test_vllm_finds_a_draft_in_a_subfolder_of_the_target(draft, check, tmp_path, key):
    target = write_target(tmp_path / "target")
    draft.folder = target / "eagle3"
    assert check(VLLM.replace('"model": "DRAFT", ', key), target).engines["vllm"].verdict == "ok"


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


def test_a_draft_with_a_standard_config_cannot_be_served_alone(draft, target):
    assert not validate(draft.save(), target=target, command="vllm serve /elsewhere/draft").ok


def test_nothing_is_run_or_expanded(check, draft, target, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(target))
    report = check(f'{SGLANG} --dtype "$(touch {tmp_path}/ran)"; touch {tmp_path}/ran')
    assert (report.engines["sglang"].verdict, (tmp_path / "ran").exists()) == ("unknown", False)
    with pytest.raises(CannotCheckError, match=r"does not expand variables.+ --target"):
        check(SGLANG.replace("TARGET", "$MODEL"))
    line = SGLANG.replace("TARGET", "$MODEL").replace("DRAFT", "/on/another/machine")
    assert validate(draft.folder, target=target, command=line).ok


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "does not start a supported engine"),
        ("ls -l", "does not start a supported engine"),
        (VLLM[:-1], "inside a quoted string"),
        ("vllm serve", "draft"),
        (f"{VLLM}\n{SGLANG}", "more than one server"),
        (VLLM.replace("DRAFT", "/absent"), "Pass the draft as SOURCE"),
    ],
)
def test_text_without_one_usable_server_command_is_a_usage_error(cli, line, cause):
    status, _, err = cli("validate", "--command", line)
    assert (status, cause in err) == (2, True)


def test_a_command_that_serves_a_different_model_than_the_checked_one_is_a_warning(draft, target, tmp_path):
    line = SGLANG.replace("DRAFT", str(draft.save()))
    other = write_target(tmp_path / "other", vocab_size=512)
    assert found(validate(draft.folder, target=target, command=line.replace("TARGET", str(target)))) == []
    report = validate(draft.folder, target=target, command=line.replace("TARGET", str(other)))
    assert found(report, "warning") == ["serving-command"]


def test_a_speculators_draft_in_the_speculative_config_needs_the_number_of_tokens(draft, target):
    settings = json.dumps({"method": "eagle3", "model": str(draft.speculators(norm_before_residual=False).save())})
    verdict = validate(None, command=f"vllm serve {target} --speculative-config '{settings}'").engines["vllm"]
    assert verdict.verdict == "fails"
