"""Test the probe on files of captured hidden states."""

import json
import sys

import pyarrow
import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError
from testkit.drafts import IDS
from testkit.tiny_target import PROMPT_LENGTH, TAPS, changed, probe
from tests.commands.probe.helpers import capture, figures


def test_captured_states_without_the_last_layer_give_no_overlap(tiny, tmp_path):
    folder = capture(tiny, tmp_path / "states", "vllm without the last layer")
    report = probe(tiny, hidden_states=folder)
    assert (report.steps[0].overlap, report.steps[0].rows) == (None, 24 * 20)
    assert any("no overlap" in note for note in report.notes)
    with pytest.raises(CannotCheckError, match="ranks settings by overlap"):
        probe(tiny, hidden_states=folder, diagnose=True)
    with pytest.raises(CannotCheckError, match="embedding table"):
        probe(tiny, hidden_states=folder, target=tiny.target / "config.json")


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"other": torch.ones(1)}, "not a file of captured hidden states"),
        ({"token_ids": torch.tensor([1, 999]), "hidden_states": torch.ones(2, 3, 64)}, "does not have"),
        (
            {"token_ids": torch.tensor([1, 2]), "hidden_states": torch.ones(2, 2, 64)},
            "should contain 3 hidden states of size 64",
        ),
    ],
)
def test_an_invalid_captured_file_is_rejected(tiny, tmp_path, tensors, words):
    save_file(tensors, tmp_path / "hs_0.safetensors")
    with pytest.raises(UsageError, match=words):
        probe(tiny, hidden_states=tmp_path)


def test_a_diagnosis_on_captured_states_is_never_conclusive(tiny, tmp_path):
    diagnosis = probe(tiny, hidden_states=capture(tiny, tmp_path / "states", "specforge"), diagnose=True).diagnosis
    assert (diagnosis.conclusive, diagnosis.mends, diagnosis.by_layer) == (False, [], [])


def test_fp8_captures_are_read_with_their_scales(tiny, tmp_path):
    folder = capture(tiny, tmp_path / "states", "vllm")
    expected = probe(tiny, hidden_states=folder).steps[0].overlap
    for path in folder.iterdir():
        tensors = load_file(path)
        scales = tensors["hidden_states"].abs().amax((1, 2), keepdim=True) / 448
        tensors["hidden_states"] = (tensors["hidden_states"] / scales).to(torch.float8_e4m3fn)
        save_file(tensors | {"hidden_states_scales": scales}, path)
    assert probe(tiny, hidden_states=folder).steps[0].overlap == pytest.approx(expected, abs=0.03)
    save_file(tensors, path)
    with pytest.raises(UsageError, match="no scale"):
        probe(tiny, hidden_states=folder)


def test_a_minimum_with_captured_states_needs_captured_taps(tiny, tmp_path, cli):
    states = capture(tiny, tmp_path / "states", "specforge")
    wrong = changed(tiny, tmp_path, eagle_config={}, **{IDS: [2, 4, 5]})
    flags = ("--target", tiny.target, "--hidden-states", states, "--min-accept-length=1.2", "--device=cpu")
    status, _, err = cli("probe", wrong, *flags, "--engine=vllm")
    assert (status, "--captured-taps" in err) == (3, True)
    status, _, err = cli("probe", wrong, *flags, "--engine=vllm", "--captured-taps=1,3,5")
    assert (status, "the taps [2, 4, 5], but the captured files contain the taps [1, 3, 5]" in err) == (1, True)
    assert cli("probe", tiny.draft, *flags, "--captured-taps=1,3,5")[0] == 0


def test_captured_taps_are_compared_with_those_that_the_engine_reads(tiny, tmp_path):
    options = {"hidden_states": capture(tiny, tmp_path / "states", "specforge"), "captured_taps": TAPS}
    assert probe(tiny, engine="sglang", **options).ok
    with pytest.raises(InvalidCheckpointError, match=r"vLLM .* would capture the taps"):
        probe(tiny, changed(tiny, tmp_path, **{IDS: [2, 4, 5]}), engine="vllm", **options)


@pytest.mark.parametrize(("order", "taps"), [([0, 1, 2, 3], [1, 3, 5, 6]), ([2, 1, 0, 3], [5, 3, 1])])
def test_captured_taps_may_name_the_last_layer_or_another_order(tiny, tmp_path, order, taps):
    folder = capture(tiny, tmp_path / "states", "vllm")
    expected = probe(tiny, hidden_states=folder)
    for path in folder.iterdir():
        tensors = load_file(path)
        save_file(tensors | {"hidden_states": tensors["hidden_states"][:, order].contiguous()}, path)
    assert figures(probe(tiny, hidden_states=folder, captured_taps=taps)).expected == figures(expected)


def test_captured_taps_need_captured_states(tiny):
    with pytest.raises(UsageError, match="--hidden-states"):
        probe(tiny, captured_taps=TAPS)


@pytest.mark.parametrize("key", ["hidden_state", "aux_hidden_state"])
def test_a_nan_in_any_captured_state_is_an_error(tiny, tmp_path, key):
    folder = capture(tiny, tmp_path / "states", "specforge")
    tensors = torch.load(folder / "3.ckpt")
    tensors[key][0, 10, 5] = torch.nan
    torch.save(tensors, folder / "3.ckpt")
    with pytest.raises(UsageError, match=r"3\.ckpt contains NaN"):
        probe(tiny, hidden_states=folder)


def write_dataset(folder, sequences):
    """Write the files that `datasets` saves for speculators, in two shards of several batches."""
    names = [f"data-0000{shard}-of-00002.arrow" for shard in range(2)]
    for name, rows in zip(names, sequences.chunk(2), strict=True):
        masks = (torch.arange(rows.shape[1]) >= PROMPT_LENGTH).expand_as(rows).long()
        table = pyarrow.table({"input_ids": rows.tolist(), "loss_mask": masks.tolist(), "seq_len": [22] * len(rows)})
        with pyarrow.ipc.new_stream(folder / name, table.schema) as stream:
            stream.write_table(table, max_chunksize=5)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text("{}")


@pytest.mark.parametrize("given", [".", "hidden_states"])
def test_speculators_captures_are_scored_by_the_loss_masks_of_their_dataset(tiny, tmp_path, given):
    write_dataset(tmp_path, tiny.sequences)
    capture(tiny, tmp_path / "hidden_states", "vllm")
    assert figures(probe(tiny, hidden_states=tmp_path / given)).expected == figures(probe(tiny))


def test_a_dataset_that_does_not_match_the_captured_files_is_rejected(tiny, tmp_path, monkeypatch):
    folder = capture(tiny, tmp_path / "hidden_states", "vllm")
    for sequences, words in ((tiny.sequences.flip(0), "differ from its row"), (tiny.sequences[:8], "has 8 rows")):
        write_dataset(tmp_path, sequences)
        with pytest.raises(UsageError, match=words):
            probe(tiny, hidden_states=folder)
    (tmp_path / "data-00000-of-00002.arrow").write_text("damaged")
    with pytest.raises(UsageError, match=r"loss masks .* cannot be read"):
        probe(tiny, hidden_states=folder)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CannotCheckError, match="needs pyarrow"):
        probe(tiny, hidden_states=folder)
