"""The probe gives the right figure or none: captured taps, loss masks, quantised targets and files of prompts."""

import json
import shutil
import sys

import pyarrow
import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.commands.probe.prompts import read_prompts
from testkit.drafts import IDS
from testkit.tiny_target import PROMPT_LENGTH, TAPS, changed, probe
from tests.commands.probe.test_probe import capture, figures


def test_a_gate_on_captured_states_needs_their_taps(tiny, tmp_path, cli):
    states = capture(tiny, tmp_path / "states", "specforge")
    wrong = changed(tiny, tmp_path, eagle_config={}, **{IDS: [2, 4, 5]})
    flags = ("--target", tiny.target, "--hidden-states", states, "--min-accept-length=1.2", "--device=cpu")
    status, _, err = cli("probe", wrong, *flags, "--engine=vllm")
    assert (status, "--captured-taps" in err) == (3, True)
    status, _, err = cli("probe", wrong, *flags, "--engine=vllm", "--captured-taps=1,3,5")
    assert (status, "the taps [2, 4, 5], but the captured files hold the taps [1, 3, 5]" in err) == (1, True)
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
    with pytest.raises(UsageError, match=r"3\.ckpt holds NaN"):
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


def test_a_dataset_that_does_not_fit_the_captures_gives_no_figure(tiny, tmp_path, monkeypatch):
    folder = capture(tiny, tmp_path / "hidden_states", "vllm")
    for sequences, words in ((tiny.sequences.flip(0), "other tokens than its row"), (tiny.sequences[:8], "has 8 rows")):
        write_dataset(tmp_path, sequences)
        with pytest.raises(UsageError, match=words):
            probe(tiny, hidden_states=folder)
    (tmp_path / "data-00000-of-00002.arrow").write_text("damaged")
    with pytest.raises(UsageError, match=r"loss masks .* cannot be read"):
        probe(tiny, hidden_states=folder)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CannotCheckError, match="needs pyarrow"):
        probe(tiny, hidden_states=folder)


def changed_target(tiny, tmp_path, change):
    target = shutil.copytree(tiny.target, tmp_path / "target")
    tensors = load_file(tiny.target / "model.safetensors")
    save_file(tensors | change(tensors), target / "model.safetensors", {"format": "pt"})
    return target


def as_fp8(tensors):
    scales = {name: tensor.abs().max() / 448 for name, tensor in tensors.items() if "_proj" in name}
    levels = {name: (tensors[name] / scale).to(torch.float8_e4m3fn) for name, scale in scales.items()}
    return levels | {f"{name}_scale": scale for name, scale in scales.items()}


@pytest.mark.parametrize("in_config", [False, True])
def test_a_target_whose_scales_transformers_leaves_out_gives_no_figure(tiny, tmp_path, in_config):
    target, settings = changed_target(tiny, tmp_path, as_fp8), {"quant_algo": "FP8", "quant_method": "modelopt"}
    (target / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    if in_config:
        config = json.loads((target / "config.json").read_text())
        (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(CannotCheckError, match=r"quantised in a format|could not load"):
        probe(tiny, target=target)


def test_a_target_that_computes_nan_gives_no_figure(tiny, tmp_path):
    target = changed_target(tiny, tmp_path, lambda t: {"model.norm.weight": t["model.norm.weight"] * torch.nan})
    with pytest.raises(CannotCheckError, match="target's states or probabilities are NaN"):
        probe(tiny, target=target)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.csv", "Why?\nHow?\n", "CSV"),
        ("p.txt", "id,Prompt,category\r\n1,Why?,qa\r\n", "CSV"),
        ("p.txt", "prompt\tanswer\nWhy?\tBecause\n", "TSV"),
        ("p.YML", "- Why?\n", "YAML"),
        ("p", "prompts:\n  - Why?\n", "YAML"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("p.jsonl", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("p.txt", "<!DOCTYPE html>\n<title>Log in</title>\n", "HTML"),
        ("p.txt", '{\n  "prompt": "Why?"\n}\n', "not JSON"),
    ],
)
def test_another_format_is_not_read_as_one_prompt_a_line(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=words):
        read_prompts(tmp_path / name, 9)


@pytest.mark.parametrize("line", ["Question: why, and how?", "text", "- Why?", "Hello, text me", "{x} is a set. Why?"])
def test_a_prompt_that_resembles_another_format_is_read(tmp_path, line):
    (tmp_path / "p.txt").write_text(f"{line}\nHow?\n")
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / "p.txt", 9)] == [line, "How?"]
