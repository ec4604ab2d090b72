"""Any release of an engine gets a verdict, from the facts of the known ones."""

import pytest
from packaging.version import Version

from eagle3_spec import UsageError, fix_checkpoint, launch_command
from eagle3_spec.facts.releases import known_versions, load_release
from testkit.drafts import validate
from testkit.engine_cases import CASES, write_target

KNOWN = [(engine, version) for engine in ("sglang", "vllm") for version in known_versions(engine)]


def verdict(folder, target, key):
    return validate(folder, target=target, engines=[key]).engines[key]


@pytest.mark.parametrize(("engine", "oldest", "least"), [("sglang", "0.5.4", 4), ("vllm", "0.11.0", 6)])
def test_the_known_releases_are_in_order(engine, oldest, least):
    versions = known_versions(engine)
    assert (versions[0], versions) == (oldest, sorted(versions, key=Version))
    assert len(versions) >= least


@pytest.mark.parametrize(("engine", "version"), KNOWN)
def test_every_release_serves_a_classic_draft_for_a_llama_and_refuses_gpt2(draft, target, engine, version):
    report = draft.ids().validate(target=target, engines=[f"{engine}@{version}"])
    assert {(item.verdict, *item.taps) for item in report.engines.values()} == {("ok", 2, 6, 9)}
    assert "GPT2LMHeadModel" in load_release(engine, version).refused


def test_between_two_releases_that_agree_the_verdict_is_theirs(draft, target):
    found = verdict(draft.ids().save(), target, "vllm@0.26.1")
    assert (found.version, found.verdict, found.evidence) == ("0.26.1", "ok", "source")


def test_between_two_that_differ_it_is_unknown_and_names_both(tmp_path, target, cli):
    folder = CASES["aux_ids_top_level"].write(tmp_path / "draft")  # 0.11.0 reads no ids
    found = verdict(folder, target, "vllm@0.11.0.post1")
    assert found.verdict == "unknown"
    assert found.undecided == ["vLLM lies between 0.11.0, whose verdict is degrades, and 0.12.0, whose verdict is ok"]
    assert cli("validate", folder, "--target", target, "--engine=vllm@0.11.0.post1")[0] == 3


def test_ids_that_only_one_of_vllms_model_runners_reads_leave_it_open(draft, target):
    found = verdict(draft.ids([1, 5, 8]).save(), target, "vllm@0.26.0")
    assert found.verdict == "unknown"
    assert "[1, 5, 8] in its V1 model runner and [2, 6, 9] in V2" in found.undecided[0]


def test_beyond_the_known_releases_it_says_so(draft, target):
    newer, older = (verdict(draft.save(), target, key) for key in ("sglang@9.0", "sglang@0.4.10"))
    assert (newer.verdict, older.verdict) == ("ok", "unknown")
    assert "newer than any known release" in newer.caveats[0]
    assert "older than the oldest known release, 0.5.4" in older.undecided[0]


def test_launch_keeps_what_was_asked_for_in_a_release_before_the_oldest(draft, target):
    command = launch_command(draft.save(), target, "vllm@0.10.0", tp=2, draft_tokens=5).command
    assert "--tensor-parallel-size 2" in command
    assert '"num_speculative_tokens": 5' in command


def test_a_class_that_came_later_names_its_first_release(draft, tmp_path):
    target = write_target(tmp_path / "target", architectures=["Qwen3_5ForConditionalGeneration"])
    assert "Qwen3_5ForConditionalGeneration before 0.5." in verdict(draft.save(), target, "sglang@0.5.4").undecided[0]


def test_a_failure_names_the_first_release_that_works(draft, target):
    folder, versions = draft.mla().save(), known_versions("sglang")
    found = verdict(folder, target, "sglang@0.5.4")
    before = versions[versions.index(found.works_from) - 1]
    outcomes = [verdict(folder, target, f"sglang@{version}").verdict for version in (before, found.works_from)]
    assert [found.verdict, *outcomes] == ["fails", "fails", "ok"]
    assert found.works_from in launch_command(folder, target, "sglang@0.5.4").notes[0]


def test_installed_is_the_version_of_the_package_beside_us(draft, target, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="vllm is not installed"):
        draft.validate(engines=["vllm@installed"])
    (package := tmp_path / "site" / "vllm-0.26.0+cu129.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: vllm\nVersion: 0.26.0+cu129\n")
    monkeypatch.syspath_prepend(package.parent)
    assert draft.ids().validate(target=target, engines=["vllm@installed"]).engines["vllm@0.26.0"].verdict == "ok"


@pytest.mark.parametrize("key", ["vllm@", "vllm@latest", "sglang@1..2", "tensorrt-llm@1.0"])
def test_what_is_no_version_is_a_usage_error_with_an_example(draft, cli, key):
    status, _, err = cli("validate", draft.save(), "--engine", key)
    assert status == 2
    assert "for example" in err or "alone" in err


def test_fix_gives_a_class_that_both_engines_have(draft, target, tmp_path):
    fixed = fix_checkpoint(draft.set(architectures=["Qwen2ForCausalLMEagle3"]).save(), tmp_path / "fixed", target)
    assert '["LlamaForCausalLMEagle3"]' in fixed.changes[0]
