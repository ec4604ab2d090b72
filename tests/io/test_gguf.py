"""Reading GGUF files. The files in data/gguf were written by llama.cpp's own converter."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from eagle3_spec import inspect_checkpoint
from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.io.containers.gguf import read_gguf
from eagle3_spec.io.faults import FileFault, UnsupportedFile
from eagle3_spec.io.sources.virtual import MemorySource
from eagle3_spec.runtime import load_draft
from eagle3_spec.spec.tensors.stored import GGUF_SCALES
from testkit.drafts import GOLDEN, found, only, validate
from testkit.ggufs import converted, write_gguf
from testkit.hub_server import REPO
from tests.io.test_hub import hub  # noqa: F401

CONVERTED = sorted(GOLDEN.parent.glob("gguf/*.gguf"))


@pytest.fixture
def tensors(draft):
    return converted(draft)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gguf" / "draft.gguf"


@pytest.mark.parametrize("file", CONVERTED, ids=lambda file: file.name)
def test_a_converted_draft_passes_and_gives_its_trainers_logits(file):
    name, kind, _ = file.name.split(".")
    report = validate(file, depth="forward")
    source = validate(GOLDEN / name)
    # llama.cpp stores this draft's own beta_fast and beta_slow, and then runs with the defaults.
    warnings = ["engine-verdict"] if name == "specforge-rope-yarn" else []
    assert (report.ok, found(report, "warning"), report.dialect) == (True, warnings, "gguf")
    assert report.forward.weights == report.parameters.weights == source.parameters.weights
    recorded = load_file(GOLDEN / f"{name}.io.safetensors")
    model = load_draft(file)
    logits, _ = model(recorded["input_embeds"], recorded["aux_hidden_states"])
    assert (logits - recorded["logits"]).norm() / logits.norm() < (0.03 if kind == "q8_0" else 1e-4)
    rows = torch.arange(logits.shape[-1])
    assert torch.equal(model.target_ids(rows), load_draft(GOLDEN / name).target_ids(rows))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_each_type_passes_as_a_file_and_as_a_folder(tensors, path, target, kind):
    for source in (write_gguf(path, tensors, kind, tokens=256), path.parent):
        report = validate(source, target=target, depth="forward")
        assert (report.ok, found(report), report.parameters.total) == (True, [], 55_616)
        assert {key: (engine.verdict, engine.taps) for key, engine in report.engines.items()} == {
            "llama.cpp": ("ok", [2, 6, 9])
        }


@pytest.mark.parametrize("kind", GGUF_SCALES)
def test_the_scale_positions_agree_with_the_gguf_package(kind):
    """The bits of a NaN give a NaN only at the position of a scale. Elsewhere they are just small integers."""
    quantised = gguf.GGMLQuantizationType[kind]
    words = gguf.GGML_QUANT_SIZES[quantised][1] // 2
    blocks = np.where(np.eye(words, dtype=bool), 0x7E00, 0x1111).astype("<u2")
    is_scale = np.isnan(gguf.dequantize(blocks.view(np.uint8), quantised)).any(1)
    assert np.flatnonzero(is_scale).tolist() == sorted(position % words for position in GGUF_SCALES[kind])


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
@pytest.mark.parametrize(
    ("index", "value", "rule", "words"),
    [
        ((3, 40), float("inf"), "non-finite", "The first is at index [3, "),
        (slice(8, 12), 0, "zero-stretch", "4 zero rows (6.25% of the tensor): rows 8 to 11"),
        ((..., slice(64, None)), 0, "zero-stretch", "32 zero columns"),
        (..., 0, "all-zero", "all zeros"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damage_is_reported_with_the_gguf_tensor_name(tensors, path, kind, index, value, rule, words):
    tensors["blk.0.ffn_down.weight"][index] = value
    finding = only(validate(write_gguf(path, tensors, kind)))
    assert (finding.rule, finding.tensors, finding.file) == (rule, ["blk.0.ffn_down.weight"], "draft.gguf")
    assert words in finding.message


def test_the_values_of_blocks_are_sampled_too(tensors, path):
    assert found(validate(write_gguf(path, tensors | {"fc.weight": tensors["fc.weight"] * 1e4}))) == ["weight-scale"]


@pytest.mark.parametrize(
    ("change", "metadata", "rule", "verdict"),
    [
        (lambda t: t.pop("blk.0.attn_norm_2.weight"), {}, "tensor-missing", "fails"),
        (lambda t: t.update(d2t=t["d2t"] - torch.arange(64)), {}, "map-absolute", "degrades"),
        (lambda t: t.pop("d2t"), {}, "map-missing", "fails"),
        (lambda t: t.update({"norm.weight": t.pop("output_norm.weight")}), {}, "tensor-name", "fails"),
        (lambda t: t.update({"rope_freqs.weight": torch.zeros(8)}), {}, "config-syntax", "fails"),
        (len, {"tokenizer": False}, "gguf-tokenizer", "fails"),
        (len, {"rope.freq_base": 10000}, "config-syntax", "fails"),
        (len, {"attention.value_length": 8}, "config-syntax", "fails"),
        (len, {"rope.dimension_count": 32}, "config-syntax", "fails"),
        (len, {"rope.scaling.type": "foo"}, "config-syntax", "fails"),
        (len, {"attention.head_count": 0}, "config-field", "fails"),
        (lambda t: t.update(d2t=torch.arange(64)), {}, "map-placeholder", "degrades"),
        (lambda t: t.update(d2t=t["d2t"].int()), {}, "engine-verdict", "fails"),
        (lambda t: t.update({"blk.0.attn_q.bias": torch.ones(64)}), {}, "tensor-unexpected", "fails"),
        (len, {"attention.key_length": None, "attention.head_count_kv": 4}, "weights-imply", "fails"),
        (len, {"target_layers": [2, 6, 40]}, "target-taps", "fails"),
        (len, {"rope.freq_base": float("nan")}, "config-field", "unknown"),
        (len, {"target_layers": None}, "config-missing", "fails"),
    ],
)
def test_each_problem_gives_its_rule_and_verdict(tensors, path, target, change, metadata, rule, verdict):
    change(tensors)
    report = validate(write_gguf(path, tensors, **metadata), target=target, engines=["llama.cpp"])
    assert (report.ok, report.findings[0].rule, report.engines["llama.cpp"].verdict) == (False, rule, verdict)


def test_the_taps_keep_their_listed_order(tensors, path, target):
    verdict = validate(write_gguf(path, tensors, target_layers=[9, 2, 6]), target=target).engines["llama.cpp"]
    assert (verdict.verdict, verdict.taps) == ("ok", [9, 2, 6])


def test_another_kind_of_gguf_gets_one_error(tensors, path):
    finding = only(validate(write_gguf(path, tensors, architecture="qwen3")))
    assert (finding.rule, 'the architecture "qwen3"' in finding.message) == ("not-eagle3", True)


def test_a_dflash_gguf_cannot_be_checked(tensors, path):
    report = validate(write_gguf(path, tensors, architecture="dflash"))
    assert (report.ok, "a DFlash or DSpark draft in a GGUF file" in report.incomplete) == (False, True)


@pytest.mark.parametrize(
    ("damage", "rule", "words"),
    [
        (lambda raw: raw[: len(raw) // 2], "file-truncated", "bytes missing"),
        (lambda raw: raw[:200], "file-truncated", "at least"),
        (lambda raw: b"", "file-placeholder", "is empty"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1", "file-placeholder", "Git LFS"),
        (lambda raw: b"PK" + raw[2:], "file-corrupt", "does not start with the GGUF magic bytes"),
        (lambda raw: raw[:4] + struct.pack("<I", 1) + raw[8:], "file-corrupt", "version 1"),
        (lambda raw: raw[:8] + struct.pack("<Q", 2**60) + raw[16:], "limit-exceeded", "too many tensors"),
        (lambda raw: raw[:24] + struct.pack("<Q", 2**60) + raw[32:], "file-corrupt", "far beyond the end"),
        (lambda raw: raw.replace(b"blk.0.attn_k", b"blk.0.attn_v"), "file-corrupt", "twice"),
    ],
)
def test_a_broken_file_is_reported_with_its_cause(tensors, path, damage, rule, words):
    path.write_bytes(damage(write_gguf(path, tensors).read_bytes()))
    finding = only(validate(path))
    assert (finding.rule, words in finding.message) == (rule, True)


def test_at_depth_config_a_broken_header_still_fails(tensors, path):
    assert validate(write_gguf(path, tensors), depth="config").ok
    path.write_bytes(path.read_bytes()[:200])
    assert "truncated" in only(validate(path, depth="config")).message


def test_an_unsupported_file_exits_3(tensors, path, cli):
    path.write_bytes(b"GGUF" + struct.pack(">I", 3) + write_gguf(path, tensors).read_bytes()[8:])
    status, _, err = cli("validate", path)
    assert (status, "big-endian" in err) == (3, True)
    status, _, err = cli("validate", write_gguf(path, tensors, "MXFP4"))
    assert (status, "the type MXFP4" in err) == (3, True)
    status, _, err = cli("validate", write_gguf(path, tensors | {"blk.0.attn_gate.weight": torch.ones(64, 64)}))
    assert (status, "unknown weight blk.0.attn_gate.weight" in err) == (3, True)


@given(st.lists(st.tuples(st.integers(0, 1800), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_a_changed_header_is_read_or_reported_and_never_crashes(edits):
    raw = bytearray(CONVERTED[1].read_bytes())
    for position, new in edits:
        raw[position : position + len(new)] = new
    try:
        assert EAGLE3.read_config(read_gguf(MemorySource({"f": bytes(raw)}), "f").config).flat
    except (FileFault, UnsupportedFile) as fault:
        assert str(fault).startswith(("f ", "In f,"))


def test_the_draft_in_a_folder_is_checked_and_other_files_are_listed(draft, tensors, path):
    write_gguf(path.with_name("a-target.gguf"), {}, architecture="llama")
    report = validate(write_gguf(path, tensors).parent)
    assert (report.ok, only(report).severity, only(report).file) == (True, "note", "a-target.gguf")
    report = draft.then(lambda folder: write_gguf(folder / "draft.gguf", tensors)).validate()
    assert (report.dialect, only(report).file) == ("specforge", "draft.gguf")


def test_a_gguf_may_be_the_target_too(tensors, path):
    for architecture, verdict in (("llama", "ok"), ("deepseek2", "fails")):
        target = write_gguf(path.with_name("target.gguf"), {}, architecture=architecture, block_count=12)
        assert validate(write_gguf(path, tensors), target=target).engines["llama.cpp"].verdict == verdict


def test_other_engines_and_fix_reject_a_gguf(tensors, path, target, cli):
    report = validate(write_gguf(path, tensors), target=target, engines=["vllm"])
    assert "cannot load EAGLE-3 drafts from a GGUF" in report.engines["vllm"].reasons[0]
    status, _, err = cli("fix", path, path.parent.parent / "out", "--set", "rope_theta=5")
    assert (status, "cannot write a GGUF" in err) == (1, True)


def test_inspect(tensors, path, target, cli):
    inspection = inspect_checkpoint(write_gguf(path, tensors), target)
    assert (inspection.taps, inspection.draft_vocab_size, list(inspection.launch)) == ([2, 6, 9], 64, ["llama.cpp"])
    assert inspection.weights_bytes == 55_296 * 34 // 32 + 4 * 64 * 4 + 64 * 8
    assert all(words in cli("inspect", path)[1] for words in ("GGUF metadata", "Q8_0", "  draft.gguf"))


@pytest.mark.parametrize("name", ["", "/small", "/small/draft.gguf"])
def test_on_the_hub_only_the_header_and_the_map_are_read(hub, draft, name):  # noqa: F811
    for file in hub.folder.iterdir():
        file.unlink()
    path = hub.folder / ("small" if name else "") / "draft.gguf"
    write_gguf(path, converted(draft.put("embed_tokens.weight", 256, 64)), "F32")
    report = validate(f"hf://{REPO}{name}")
    assert (report.ok, report.depth, report.dialect) == (True, "structure", "gguf")
    assert hub.sent < path.stat().st_size / 4
    assert validate(f"hf://{REPO}{name}", depth="values").ok


def test_a_checkpoint_in_a_subfolder_of_a_repository(hub, draft, target, cli):  # noqa: F811
    draft.folder = hub.folder / "drafts" / "eagle3"
    draft.set(head_dim=32).save()
    for name in (f"hf://{REPO}/drafts/eagle3@main", f"{hub.url}/{REPO}/tree/main/drafts/eagle3"):
        assert found(validate(name)) == ["weights-imply"]
    assert cli("validate", f"hf://{REPO}/absent")[0] == 2
    draft.set(head_dim=16).save()
    settings = json.dumps({"method": "eagle3", "subfolder": "drafts/eagle3", "num_speculative_tokens": 3})
    assert validate(None, command=f"vllm serve {REPO} --speculative-config '{settings}'", target=target).ok


def test_token_ids_that_could_also_be_offsets_are_valid(tensors, path):
    assert found(validate(write_gguf(path, tensors | {"d2t": torch.arange(20, 148, 2)}))) == []


def test_depth_config_gives_the_same_verdict(tensors, path, target):
    report = validate(write_gguf(path, tensors), target=target, depth="config", engines=["llama.cpp"])
    assert (report.ok, report.parameters.total) == (True, 55_616)


def test_a_gguf_does_not_hide_a_checkpoints_missing_weights(draft, tensors):
    (draft.save() / "model.safetensors").unlink()
    write_gguf(draft.folder / "other.gguf", {}, architecture="llama")
    assert found(validate(draft.folder)) == ["weights-missing"]
    write_gguf(draft.folder / "draft.gguf", tensors)
    assert "other.gguf and config.json are in the folder too" in only(validate(draft.folder)).message
    (draft.folder / "model.safetensors.index.json").write_text('{"weight_map": {"fc.weight": "a.safetensors"}}')
    assert found(validate(draft.folder), "error") == ["shard-index"]


def test_one_folder_may_hold_the_draft_and_the_target(draft, tensors, path):
    write_gguf(path.with_name("target.gguf"), {}, architecture="llama", block_count=12)
    folder = write_gguf(path, tensors).parent
    assert validate(folder, target=folder).engines["llama.cpp"].verdict == "ok"
    report = draft.validate(target=folder)
    assert [engine.verdict for engine in report.engines.values()] == ["unknown", "unknown", "ok"]
    assert (report.passed_for, found(report)) == (["llama.cpp"], [])


def test_a_gguf_without_the_suffix_gets_a_hint_to_rename_it(tensors, path, cli):
    status, _, err = cli("validate", write_gguf(path, tensors).rename(path.with_name("blob")))
    assert (status, "a name that ends in .gguf" in err) == (2, True)


def test_annotations_point_at_the_file(tensors, path, cli):
    assert "draft.gguf,line=1" in cli("validate", write_gguf(path, tensors, block_count=2), "--format=github")[1]


ARRAY, INT32, INT64, STRING = (gguf.GGUFValueType[name] for name in ("ARRAY", "INT32", "INT64", "STRING"))
TOKENS = [f"t{index}" for index in range(256)]


@pytest.mark.parametrize(
    ("keys", "rule", "words"),
    [
        ({"tokenizer.ggml.tokens": None}, "gguf-tokenizer", "tokenizer.ggml.tokens is missing"),
        ({"tokenizer.ggml.merges": None}, "gguf-tokenizer", "tokenizer.ggml.merges is missing"),
        ({"tokenizer.ggml.tokens": [*TOKENS[:-1], "t7"]}, "gguf-tokenizer", 'lists "t7" twice'),
        ({"tokenizer.ggml.token_type": (ARRAY, INT32, [1] * 255)}, "gguf-tokenizer", "255 entries for 256 tokens"),
        ({"tokenizer.ggml.token_type": (ARRAY, INT64, [1] * 256)}, "gguf-tokenizer", "not array of int32"),
        ({"tokenizer.ggml.scores": [0.5] * 8}, "gguf-tokenizer", "8 entries for 256 tokens"),
        ({"tokenizer.ggml.pre": "brand-new"}, "engine-verdict", 'does not know the pre-tokenizer "brand-new"'),
        ({"tokenizer.ggml.model": "brand-new"}, "engine-verdict", 'does not know the tokenizer "brand-new"'),
        ({"eagle3.target_layers": (ARRAY, INT64, [2, 6, 9])}, "config-syntax", "needs array of int32"),
    ],
)
def test_metadata_that_llama_cpp_rejects_is_an_error(tensors, path, target, keys, rule, words):
    report = validate(write_gguf(path, tensors, tokens=256, tokenizer_keys=keys), target=target)
    assert (report.ok, only(report).rule, report.engines["llama.cpp"].verdict) == (False, rule, "fails")
    assert words in only(report).message


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.token_type": (ARRAY, INT32, [1] * 256)},
        {"tokenizer.ggml.pre": "kimi-k2", "tokenizer.ggml.merges": None},
        {"tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": None, "tokenizer.ggml.scores": [0.5] * 256},
        {"tokenizer.ggml.tokens": [*TOKENS[:-2], "\0", "\0"]},
    ],
)
def test_a_tokenizer_that_llama_cpp_loads_passes(tensors, path, target, keys):
    assert validate(write_gguf(path, tensors, tokens=256, tokenizer_keys=keys), target=target).passed_for == [
        "llama.cpp"
    ]


def test_norms_get_the_same_findings_as_in_safetensors(draft, path):
    for name, rules in (("midlayer.input_layernorm.weight", []), ("norm.weight", ["norm-values"])):
        draft.change(name, lambda norm: norm - 1)
        assert found(draft.validate()) == found(validate(write_gguf(path, converted(draft)))) == rules
