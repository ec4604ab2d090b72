"""Files as people save them, shards, pickles, and the limits."""

import collections
import json
import os
import pickle
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from eagle3_spec import InvalidCheckpointError
from eagle3_spec.report.validation import DEPTHS
from eagle3_spec.runtime import load_draft
from testkit.drafts import Draft, Q, Trap, found, only, validate

CONFIG, WEIGHTS, BIN, INDEX = "config.json", "model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    "edit",
    [
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: raw.replace(b"  ", b"\t"),
        lambda raw: json.dumps(json.loads(raw), sort_keys=True).encode(),
        lambda raw: raw.replace(b"{", '{"note": "é, // no comment ,]",'.encode(), 1),
    ],
)
def test_spelling_of_the_json_changes_nothing(draft, edit):
    assert draft.validate() == draft.rewrite(CONFIG, edit).validate()


@pytest.mark.parametrize(
    ("edit", "words", "line"),
    [
        (lambda raw: b"\xef\xbb\xbf" + raw, "byte-order mark", 1),
        (lambda raw: raw.decode().encode("utf-16"), "UTF-16", 1),
        (lambda raw: raw.decode().encode("utf-16-be"), "UTF-16", 1),
        (lambda raw: raw.replace(b'"llama",', b'"llama", "by": "Ren\xe9",'), "not UTF-8", 5),
        (lambda raw: raw.replace(b'"llama",', b'"llama", // "why"'), "comment", 5),
        (lambda raw: raw.replace(b'"llama",', b'"llama", /* a */').replace(b"\n", b"\r\n"), "comment", 5),
        (lambda raw: raw.replace(b'Eagle3"', b'Eagle3",'), "trailing comma", 3),
    ],
)
def test_refused_syntax_is_named_and_the_rest_is_checked(draft, edit, words, line):
    syntax, other = draft.set(head_dim=8).rewrite(CONFIG, edit).validate().findings
    assert (syntax.rule, syntax.severity, syntax.line) == ("config-syntax", "error", line)
    assert words in syntax.message
    assert (other.rule, other.line) == ("weights-imply", 11)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda raw: raw[:200], "ends too early"),
        (lambda raw: raw.replace(b"false", b"False"), "line 17"),
        (lambda _: b"[]", "a list"),
    ],
)
def test_an_unreadable_config_still_lets_the_values_be_checked(draft, edit, words):
    report = draft.poke(Q, (0, 0), torch.nan).rewrite(CONFIG, edit).validate()
    assert found(report) == ["config-syntax", "non-finite"]
    assert words in report.findings[0].message


def test_a_duplicate_key_is_placed_at_the_one_that_counts(draft):
    finding = only(
        draft.rewrite(CONFIG, lambda raw: raw.replace(b'g": {', b'g": {"a/b": 1,\n\n"a\\u002fb": 2,')).validate()
    )
    assert (finding.pointer, finding.line) == ("/eagle_config/a~1b", 23)


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS, BIN])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><p>", "HTML"),
    ],
)
def test_a_placeholder_is_named(draft, file, content, words):
    finding = only((draft.as_bin() if file == BIN else draft).rewrite(file, lambda _: content).validate())
    assert (finding.rule, finding.file) == ("file-placeholder", file)
    assert words in finding.message


@pytest.mark.parametrize("kept", [3, 100, 5000])
@pytest.mark.parametrize("file", [WEIGHTS, BIN])
def test_a_cut_download_is_named(draft, file, kept):
    (draft.as_bin() if file == BIN else draft).rewrite(file, lambda raw: raw[: kept + (file == BIN)])
    report = draft.validate(depth="forward")
    assert found(report) == ["file-truncated"]
    assert "non-finite" not in report.passed


def test_a_pipe_is_not_opened(draft):
    draft.remove(WEIGHTS).then(lambda folder: os.mkfifo(folder / WEIGHTS))
    assert "not a regular file" in only(draft.validate()).message


def test_a_file_without_permission_is_named(draft, monkeypatch):
    folder, real = draft.save(), type(draft.folder).open

    def refuse(path, *arguments):  # root may read any file, whatever its mode
        if path.name == WEIGHTS:
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments)

    monkeypatch.setattr(type(folder), "open", refuse)
    assert only(validate(folder)).message == f"{WEIGHTS} cannot be read: Permission denied."


def test_odd_paths_and_cache_links_change_nothing(tmp_path):
    folder, snapshot = Draft(tmp_path / "blobs é").save(), tmp_path / "snap shot"
    snapshot.mkdir()
    for number, name in enumerate((CONFIG, WEIGHTS)):
        (snapshot / name).symlink_to((folder / name).rename(folder / str(number)))
    (snapshot / f"._{WEIGHTS}").write_bytes(b"\0\5\26\7")
    for source in (snapshot, f"{snapshot}/", snapshot / WEIGHTS):
        assert validate(source, depth="forward").findings == []


def edit_index(change):
    def edit(raw):
        index = json.loads(raw)
        change(index["weight_map"])
        return json.dumps(index).encode()

    return edit


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda where: where.pop(Q), "not listed"),
        (lambda where: where.update(ghost=FIRST), "ghost is missing from the shard"),
        (lambda where: where.update({Q: SECOND}), "missing from the shard"),
        (lambda where: where.update(x=f"../draft/{FIRST}"), "outside its own folder"),
        (lambda where: where.update(x="/etc/hostname"), "outside its own folder"),
        (lambda where: where.update(x=3), "no weight_map"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(draft, change, words):
    finding = only(draft.sharded().rewrite(INDEX, edit_index(change)).validate())
    assert finding.rule == "shard-index"
    assert words in finding.message


def test_a_stale_index_and_a_clone_without_lfs_are_one_finding_each(draft):
    assert "delete it" in only(draft.sharded().remove(FIRST).remove(SECOND).extra_file(WEIGHTS).validate()).hint
    draft.edits.clear()
    for shard in (FIRST, SECOND):
        draft.rewrite(shard, lambda _: b"version https://git-lfs.github.com/spec/v1")
    assert SECOND in only(draft.validate()).message


def test_a_folder_above_the_draft_points_to_it(draft):
    assert "draft/config.json" in only(validate(draft.save().parent)).message


def test_a_tensor_in_two_shards(draft):
    both = {name: tensor for name, tensor in draft.tensors.items() if name == Q or "layer" not in name}
    assert only(draft.sharded().extra_file(SECOND, both).validate()).tensors == [Q]


def test_a_lost_shard_is_told_without_an_index(draft):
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
def test_a_stray_that_leaves_the_draft_whole_is_a_warning(draft, change):
    finding = only(change(draft).validate())
    assert (finding.rule, finding.severity) == ("stray-weights", "warning")


def test_training_state_is_harmless_beside_weights_and_named_alone(draft):
    draft.then(lambda folder: torch.save({"step": 5}, folder / "training_state.pt"))
    assert draft.validate().findings == []
    assert "raw training checkpoint" in only(draft.remove(WEIGHTS).validate()).message


def test_a_bin_that_wraps_its_tensors_still_needs_exporting(draft):
    draft.as_bin().tensors = {"model": draft.tensors, "epoch": 3}
    assert "model and epoch" in only(draft.validate()).message


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_state_dict_of_parameters_is_read(draft, protocol):
    draft.fp8().change("fc.weight", torch.nn.Parameter).poke("norm.weight", 7, torch.inf)
    draft.tensors = collections.OrderedDict(draft.tensors)
    draft.tensors._metadata = {"": {"version": 1}}
    assert "index [7]" in draft.as_bin(pickle_protocol=protocol).validate().failures[0].message


def test_only_a_views_own_elements_count(draft):
    storage = torch.full((64, 256), torch.nan).bfloat16()
    storage[:, ::2] = draft.tensors[Q]
    assert draft.put(Q, storage[:, ::2]).as_bin().validate().findings == []


def test_a_tensor_larger_than_its_storage_is_refused(draft):
    draft.put(Q, torch.ones(1).expand(2**30, 2**30))
    assert "larger than its storage" in only(draft.as_bin().validate()).message


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("beside_safetensors", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda trap, path: torch.save(trap, path, _use_new_zipfile_serialization=False),
        lambda trap, path: path.write_bytes(pickle.dumps(trap, 0)),
        lambda trap, path: path.write_bytes(pickle.dumps(trap, 5)),
    ],
)
def test_a_pickle_that_would_create_a_file_is_refused(draft, tmp_path, write, beside_safetensors, depth):
    draft.then(lambda folder: write({"x": Trap(tmp_path / "made")}, folder / BIN))
    report = (draft if beside_safetensors else draft.remove(WEIGHTS)).validate(depth=depth)
    assert found(report, "error") == ["unsafe-pickle"]
    with pytest.raises(InvalidCheckpointError):
        load_draft(draft.folder)
    assert not (tmp_path / "made").exists()


def test_the_trap_is_real(tmp_path):
    pickle.loads(pickle.dumps(Trap(tmp_path / "made"))).close()
    assert (tmp_path / "made").exists()


def sparse(path, size, head=b""):
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)


def zipped_pickle(path, raw):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", raw)
    (path.parent / WEIGHTS).unlink()


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda f: sparse(f / CONFIG, 16_000_001), "16 MB"),
        (lambda f: (f / CONFIG).write_text('{"a":' * 65 + "1" + "}" * 65), "64 levels"),
        (lambda f: (f / CONFIG).write_text('{"a": [' + "[]," * 1_000_000 + "1]}"), "too many JSON values"),
        (lambda f: (f / CONFIG).write_text('{"a": ' + "1" * 5000 + "}"), "digits"),
        (lambda f: sparse(f / INDEX, 64_000_001), "64 MB"),
        (lambda f: sparse(f / WEIGHTS, 10**8 + 9, (10**8 + 1).to_bytes(8, "little")), "100 MB"),
        (lambda f: sparse(f / WEIGHTS, 99, (2**63).to_bytes(8, "little") + b"{"), "100 MB"),
        (lambda f: save_file({str(i): torch.zeros(0) for i in range(100_001)}, f / WEIGHTS), "100,000"),
        (lambda f: zipped_pickle(f / BIN, bytes(16_000_001)), "16 MB"),
        (lambda f: zipped_pickle(f / BIN, b"}" * 1_000_000), "too many objects"),
    ],
)
def test_input_past_a_limit_is_refused(draft, write, words):
    finding = only(draft.then(write).validate())
    assert finding.rule == "limit-exceeded"
    assert words in finding.message


def test_64_levels_are_within_the_limit(draft):
    assert draft.set(deep=json.loads("[" * 63 + "]" * 63)).validate().findings == []
