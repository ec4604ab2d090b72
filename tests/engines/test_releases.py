"""Any version of an engine gets a verdict, which is derived from the facts about the known releases."""

import pytest
from packaging.version import Version

from eagle3_spec import UsageError, fix_checkpoint, launch_command
from eagle3_spec.facts.releases import known_versions, load_release
from testkit.drafts import validate
from testkit.engine_cases import CASES, write_target

KNOWN = [(engine, version) for engine in ("sglang", "vllm") for version in known_versions(engine)]


def verdict(folder, target, key):
    return validate(folder, target=target, engines=[key]).engines[key]


@pytest.mark.parametrize(("engine", "oldest", "minimum_count"), [("sglang", "0.5.4", 4), ("vllm", "0.11.0", 6)])
def test_the_known_releases_are_in_order(engine, oldest, minimum_count):
    versions = known_versions(engine)
    assert (versions[0], versions) == (oldest, sorted(versions, key=Version))
    assert len(versions) >= minimum_count


@pytest.mark.parametrize(("engine", "version"), KNOWN)
def test_every_release_serves_a_plain_llama_draft_and_rejects_gpt2(draft, target, engine, version):
    report = draft.ids().validate(target=target, engines=[f"{engine}@{version}"])
    assert {(result.verdict, *result.taps) for result in report.engines.values()} == {("ok", 2, 6, 9)}
    assert "GPT2LMHeadModel" in load_release(engine, version).refused


def test_a_version_between_two_releases_that_agree_gets_their_verdict(draft, target):
    result = verdict(draft.ids().save(), target, "vllm@0.26.1")
    assert (result.version, result.verdict, result.evidence) == ("0.26.1", "ok", "source")


def test_a_version_between_two_releases_that_differ_is_unknown(tmp_path, target, cli):
    folder = CASES["aux_ids_top_level"].write(tmp_path / "draft")  # 0.11.0 reads no ids
    result = verdict(folder, target, "vllm@0.11.0.post1")
    assert result.verdict == "unknown"
    assert result.undecided == [
        "vLLM is an unknown version between 0.11.0 (verdict: degrades) and 0.12.0 (verdict: ok)"
    ]
    assert cli("validate", folder, "--target", target, "--engine=vllm@0.11.0.post1")[0] == 3


def test_ids_that_only_one_vllm_model_runner_reads_give_unknown(draft, target):
    result = verdict(draft.ids([1, 5, 8]).save(), target, "vllm@0.26.0")
    assert result.verdict == "unknown"
    assert "[1, 5, 8] in its V1 model runner and [2, 6, 9] in V2" in result.undecided[0]


def test_the_verdict_says_when_a_version_is_outside_the_known_range(draft, target):
    newer, older = (verdict(draft.save(), target, key) for key in ("sglang@9.0", "sglang@0.4.10"))
    assert (newer.verdict, older.verdict) == ("ok", "unknown")
    assert "newer than any known release" in newer.caveats[0]
    assert "older than the oldest known release, 0.5.4" in older.undecided[0]


def test_launch_keeps_its_options_for_a_version_before_the_oldest(draft, target):
    command = launch_command(draft.save(), target, "vllm@0.10.0", tp=2, draft_tokens=5).command
    assert "--tensor-parallel-size 2" in command
    assert '"num_speculative_tokens": 5' in command


def test_the_reason_names_the_first_release_that_supports_the_target(draft, tmp_path):
    target = write_target(tmp_path / "target", architectures=["Qwen3_5ForConditionalGeneration"])
    assert "Qwen3_5ForConditionalGeneration before 0.5." in verdict(draft.save(), target, "sglang@0.5.4").undecided[0]


def test_a_failure_names_the_first_release_that_works(draft, target):
    folder = draft.mla().save()
    versions = known_versions("sglang")
    result = verdict(folder, target, "sglang@0.5.4")
    before = versions[versions.index(result.works_from) - 1]
    outcomes = [verdict(folder, target, f"sglang@{version}").verdict for version in (before, result.works_from)]
    assert [result.verdict, *outcomes] == ["fails", "fails", "ok"]
    assert result.works_from in launch_command(folder, target, "sglang@0.5.4").notes[0]


def test_installed_means_the_version_in_this_environment(draft, target, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="vllm is not installed"):
        draft.validate(engines=["vllm@installed"])
    (package := tmp_path / "site" / "vllm-0.26.0+cu129.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: vllm\nVersion: 0.26.0+cu129\n")
    monkeypatch.syspath_prepend(package.parent)
    assert draft.ids().validate(target=target, engines=["vllm@installed"]).engines["vllm@0.26.0"].verdict == "ok"


@pytest.mark.parametrize("key", ["vllm@", "vllm@latest", "sglang@1..2", "tensorrt-llm@1.0"])
def test_an_invalid_version_is_a_usage_error_with_an_example(draft, cli, key):
    status, _, err = cli("validate", draft.save(), "--engine", key)
    assert status == 2
    assert "for example" in err or "without a version" in err


def test_fix_gives_a_class_that_both_engines_have(draft, target, tmp_path):
    fixed = fix_checkpoint(draft.set(architectures=["Qwen2ForCausalLMEagle3"]).save(), tmp_path / "fixed", target)
    assert '["LlamaForCausalLMEagle3"]' in fixed.changes[0]
