"""Picking a folder's weights files: shards, the shard index and stray files."""

import json

import pytest
import torch

from testkit.drafts import Q, only, validate

WEIGHTS, BIN, INDEX = "model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def edit_index(change):
    def edit(raw):
        index = json.loads(raw)
        change(index["weight_map"])
        return json.dumps(index).encode()

    return edit


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weight_map: weight_map.pop(Q), "not listed"),
        (lambda weight_map: weight_map.update(ghost=FIRST), "ghost is missing from the shard"),
        (lambda weight_map: weight_map.update({Q: SECOND}), "missing from the shard"),
        (lambda weight_map: weight_map.update(x=f"../draft/{FIRST}"), "outside its own folder"),
        (lambda weight_map: weight_map.update(x="/etc/hostname"), "outside its own folder"),
        (lambda weight_map: weight_map.update(x=3), "no weight_map"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(draft, change, words):
    finding = only(draft.sharded().rewrite(INDEX, edit_index(change)).validate())
    assert finding.rule == "shard-index"
    assert words in finding.message


def test_a_stale_index_and_a_clone_without_lfs_are_one_finding_each(draft):
    assert "Delete the index" in only(draft.sharded().remove(FIRST).remove(SECOND).extra_file(WEIGHTS).validate()).hint
    draft.edits.clear()
    for shard in (FIRST, SECOND):
        draft.rewrite(shard, lambda _: b"version https://git-lfs.github.com/spec/v1")
    assert SECOND in only(draft.validate()).message


def test_validating_the_parent_folder_suggests_the_draft(draft):
    assert "draft/config.json" in only(validate(draft.save().parent)).message


def test_a_tensor_in_two_shards(draft):
    both = {name: tensor for name, tensor in draft.tensors.items() if name == Q or "layer" not in name}
    assert only(draft.sharded().extra_file(SECOND, both).validate()).tensors == [Q]


def test_a_missing_shard_is_reported_without_an_index(draft):
    assert SECOND in only(draft.sharded().remove(INDEX).remove(SECOND).validate()).message


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.sharded().extra_file("old.safetensors"),
        lambda d: d.extra_file("optimizer.safetensors", {"state.0.exp_avg": torch.ones(2)}),
        lambda d: d.extra_file("adapter_model.safetensors", {"base.layers.0.q.lora_A.weight": torch.ones(2)}),
        lambda d: d.then(lambda folder: torch.save(d.tensors, folder / BIN)),
    ],
)
def test_a_stray_file_next_to_a_complete_draft_is_a_warning(draft, change):
    finding = only(change(draft).validate())
    assert (finding.rule, finding.severity) == ("stray-weights", "warning")


def test_training_state_is_reported_only_if_there_are_no_weights(draft):
    draft.then(lambda folder: torch.save({"step": 5}, folder / "training_state.pt"))
    assert draft.validate().findings == []
    assert "raw training checkpoint" in only(draft.remove(WEIGHTS).validate()).message
