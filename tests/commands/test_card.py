"""`inspect --format card` writes a model card with the facts that a draft's users need, and with no local path."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from eagle3_spec import InvalidCheckpointError, ProbeReport, UsageError, launch_command, model_card
from eagle3_spec.engines import engine_for
from testkit.drafts import found, validate
from testkit.engine_cases import write_target

COMMIT = "0123456789abcdef" * 2 + "01234567"
TOKENIZER = b'{"model": "not parsed for the hash"}'


@pytest.fixture
def cached_target(tmp_path):
    """A target in the layout of the Hub's cache, from which its id and revision follow."""
    folder = write_target(tmp_path / "models--org--Big-8B" / "snapshots" / COMMIT)
    (folder / "tokenizer.json").write_bytes(TOKENIZER)
    return folder


def probe_report(**changes):
    step = {"rows": 90, "top1": 0.625, "top1_interval": None, "overlap": None, "overlap_interval": None}
    values = {"source": "/home/me/run/7", "target": "/data/big", "ok": True, "min_accept_length": None, "device": "cpu"}
    values |= {"dtype": "float32", "taps": [2, 6, 9], "sequences": 12, "steps": [step], "accept_length": 1.625}
    values |= {"accept_length_interval": (1.5, 1.75), "accept_rows": 90, "coverage": 0.934, "notes": ["see /home/me"]}
    return ProbeReport(**values | changes)


def test_the_card_has_the_front_matter_and_the_facts(draft, cached_target, tmp_path):
    text = model_card(draft.save(), cached_target, probe=probe_report(), repo_id="me/draft")
    data = ModelCard(text).data
    assert data.base_model == "org/Big-8B"
    assert {"eagle3", "speculative-decoding", "sglang", "vllm"} <= set(data.tags)
    facts = [
        COMMIT,
        hashlib.sha256(TOKENIZER).hexdigest(),
        "after layers 2, 6 and 9 (of 12)",
        "64 of the target's 256",
    ]
    facts += [
        "1.62 (1.50 to 1.75)",
        "93.4%",
        "62.5%",
        "| intermediate_size | 96 |",
        "vllm serve org/Big-8B",
        '"me/draft"',
    ]
    assert [fact for fact in facts if fact not in text] == []
    assert str(tmp_path) not in text
    assert "/home/me" not in text


@pytest.mark.parametrize(
    "change",
    [lambda draft: draft, lambda draft: draft.speculators(norm_before_residual=True), lambda draft: draft.mla()],
)
def test_the_listed_releases_are_those_for_which_launch_has_a_command(draft, target, change):
    folder = change(draft).save()
    text = model_card(folder, target)
    for key in ("sglang", "vllm"):
        engine = engine_for(key)
        known = list(engine.known_versions())
        row = next(line for line in text.splitlines() if line.startswith(f"| {engine.title} |"))
        spans = [span.split(" to ") for span in row.split(" | ")[1].split(", ") if span[0].isdigit()]
        listed = [version for span in spans for version in known[known.index(span[0]) : known.index(span[-1]) + 1]]
        assert listed == [
            v
            for v in known
            if f"{key}@{v}".removesuffix(f"@{known[-1]}")
            in validate(
                folder, target=target, engines=[f"{key}@{v}"], depth="structure", ignore=["engine-verdict"]
            ).passed_for
        ]
        assert all(launch_command(folder, target, f"{key}@{version}").command for version in listed[:1])


@pytest.mark.parametrize("names", [{}, {"repo_id": "me/draft", "base_model": "org/big"}])
def test_validate_accepts_the_card(draft, tmp_path, names):
    target = write_target(tmp_path / "target", torch_dtype="float16", max_position_embeddings=16384)
    folder = draft.save()
    without_card = found(validate(folder, target=target))
    (folder / "README.md").write_text(model_card(folder, target, **names), "utf-8")
    report = validate(folder, target=target)
    assert (found(report), {"card-command", "card-syntax"} <= set(report.passed)) == (without_card, True)


def test_local_names_and_users_text_stay_out_of_the_card(draft, tmp_path):
    target = write_target(tmp_path / "secret-target")
    draft.speculators(norm_before_residual=False).config["speculators_config"]["verifier"]["name_or_path"] = str(target)
    draft.folder = tmp_path / "secret-draft"
    group = {"sequences": 1, "rounds": 1, "accept_length": 2, "accept_length_interval": None, "coverage": 1}
    report = probe_report(groups={"/secret/chats": group, "<b>a|b": group})
    text = model_card(draft.save(), target, probe=report)
    assert ("secret" in text, "<b>" in text, "a\\|b" in text) == (False, False, True)
    assert ModelCard(text).data.base_model is None


def test_the_name_in_a_speculators_config_is_not_published_because_it_may_be_a_relative_path(draft):
    data = ModelCard(model_card(draft.speculators(norm_before_residual=False).save())).data
    assert (data.base_model, data.library_name) == (None, "speculators")


def test_the_command_says_what_the_card_lacks_and_writes_utf8_to_any_console(draft, target):
    command = [sys.executable, "-m", "eagle3_spec", "inspect", draft.save(), "--target", target, "--format", "card"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=True)
    assert done.stdout.decode() == model_card(draft.folder, target)
    assert all(flag in done.stderr.decode() for flag in ("--base-model", "--repo-id", "--probe"))


def test_wrong_inputs_are_refused(cli, draft, cached_target, tmp_path):
    folder = draft.save()
    with pytest.raises(UsageError, match=r"measured with taps \[2, 5, 9\]"):
        model_card(folder, cached_target, probe=probe_report(taps=[2, 5, 9]))
    with pytest.raises(UsageError, match="measured with the target org/other"):
        model_card(folder, cached_target, probe=probe_report(target="hf://org/other"))
    with pytest.raises(UsageError, match=r"measured with rope_theta 500\.0, but this draft has 1000000"):
        model_card(folder, cached_target, probe=probe_report(settings={"rope_theta": 500.0}))
    with pytest.raises(InvalidCheckpointError, match="because of --tp"):
        model_card(folder, cached_target, tp=3)
    with pytest.raises(UsageError, match="must be a Hub id"):
        model_card(folder, base_model="/data/big")
    with pytest.raises(UsageError, match="but --target is org/Big-8B"):
        model_card(folder, cached_target, base_model="org/other")
    (tmp_path / "probe.json").write_text(json.dumps({"accept_length": 3}))
    assert cli("inspect", folder, "--format", "card", "--probe", tmp_path / "probe.json")[0] == 2
    assert cli("inspect", folder, "--probe", tmp_path / "probe.json")[0] == 2
    assert cli("inspect", folder, folder, "--format", "card")[0] == 2
    with pytest.raises(InvalidCheckpointError, match="No card was written"):
        model_card(draft.drop("d2t").save())
