"""`fix` for a config file without weights."""

import json

import pytest

from eagle3_spec import InvalidCheckpointError, UsageError, fix_checkpoint
from testkit.drafts import IDS, found, validate


@pytest.mark.parametrize(("out", "written"), [("fixed.json", "fixed.json"), ("fixed", "fixed/config.json")])
def test_a_config_is_written_as_a_file_or_into_a_folder(draft, target, out, written):
    config = draft.ids(top=[3, 5, 8]).set(tie_word_embeddings=True).save() / "config.json"
    before = config.read_bytes()
    result = fix_checkpoint(config, draft.folder / out, target)
    fixed = json.loads((draft.folder / written).read_text())
    assert (fixed["eagle_config"][IDS], fixed["tie_word_embeddings"]) == ([2, 4, 7], False)
    assert (result.report.depth, config.read_bytes()) == ("config", before)
    assert validate(draft.folder / written, target=target, engines=["sglang", "vllm"]).ok


def test_a_dry_run_writes_nothing(draft, tmp_path):
    result = fix_checkpoint(draft.speculators().save() / "config.json", tmp_path / "out.json", dry_run=True)
    assert any("speculators config → standard config" in change for change in result.changes)
    assert not (tmp_path / "out.json").exists()


def test_validate_recommends_fix_for_a_config_file(draft, target):
    report = validate(draft.ids(top=[3, 5, 8]).save() / "config.json", target=target, engines=["sglang"])
    assert "`eagle3-spec fix DRAFT COPY --target TARGET --engine sglang`" in report.failures[0].hint


def test_a_size_that_only_the_weights_could_show_is_not_guessed(draft, tmp_path):
    with pytest.raises(InvalidCheckpointError, match="hidden_size"):
        fix_checkpoint(draft.unset("hidden_size").save() / "config.json", tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()


def test_changes_to_the_weights_need_the_weights(draft, tmp_path):
    with pytest.raises(UsageError, match="give the folder"):
        fix_checkpoint(draft.save() / "config.json", tmp_path / "out.json", drop_embedding=True)


def test_the_converted_speculators_config_has_no_local_path(draft, tmp_path):
    draft.speculators().config["speculators_config"]["verifier"]["name_or_path"] = "/data/models/target"
    assert "local-path" in found(draft.validate())
    assert "local-path" not in found(fix_checkpoint(draft.folder, tmp_path / "out").report)


def test_max_position_embeddings_can_be_raised_to_match_the_target(draft, target, tmp_path):
    config = draft.set(max_position_embeddings=2048).save() / "config.json"
    result = fix_checkpoint(config, tmp_path / "out.json", target, settings={"max_position_embeddings": 8192})
    assert (found(validate(config, target=target)), found(result.report)) == (["target-context"], [])
