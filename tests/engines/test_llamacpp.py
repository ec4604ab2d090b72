"""llama.cpp's verdicts and commands. The expected verdicts come from running its converter or reading its code."""

import pytest

from eagle3_spec import fix_checkpoint, launch_command
from testkit.drafts import IDS, validate
from testkit.engine_cases import CASES, write_target
from testkit.ggufs import converted, write_gguf


def verdict(folder, target):
    return validate(folder, target=target, engines=["llama.cpp"]).engines["llama.cpp"]


@pytest.mark.parametrize(
    ("case", "expected", "words"),
    [
        *((name, "ok", "") for name in ("good", "speculators_format", "embed_own", "norm_before_fc", "rope_llama3")),
        ("aux_ids_eagle_config", "degrades", "only for the top-level"),
        ("ids_unsorted", "degrades", "reads the target after layers [8, 1, 4]"),
        ("norm_output", "degrades", "ignores norm_output"),
        ("window", "degrades", "ignores sliding_window"),
        ("hidden_act_gelu", "degrades", "ignores hidden_act"),
        ("rope_partial_top_level", "degrades", "does not compute RoPE"),
        ("fc_norm", "fails", "rejects the unexpected tensor fc_norm"),
        ("two_layers", "fails", "num_hidden_layers to be 1"),
        ("draft_vocab_absent_full", "fails", "the key draft_vocab_size"),
        ("missing_input_layernorm", "fails", "rejects a draft without"),
        ("d2t_absolute", "fails", "beyond the vocabulary"),
        ("last_tap", "fails", "cannot read this target after layer 12"),
        ("mla", "fails", "no converter for the class"),
    ],
)
def test_verdicts(tmp_path, target, case, expected, words):
    result = verdict(CASES[case].write(tmp_path / "draft"), target)
    assert (result.verdict, words in " ".join(result.reasons)) == (expected, True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"{name}ForCausalLM", "ok") for name in ("Mistral", "Qwen3", "Qwen3Moe", "GptOss", "Gemma4", "NemotronH")),
        *((f"{name}ForCausalLM", "fails") for name in ("DeepseekV3", "Qwen2", "Gemma3", "Glm4Moe", "Phi3")),
        ("MyOwnForCausalLM", "unknown"),
    ],
)
def test_only_some_targets_provide_aux_hidden_states(draft, tmp_path, name, expected):
    assert verdict(draft.save(), write_target(tmp_path / "target", architectures=[name])).verdict == expected


def test_fix_makes_a_checkpoint_convertible(draft, tmp_path, target):
    draft.ids([0, 3, 7]).full_vocab().unset("draft_vocab_size")
    draft.then(lambda folder: (folder / "model.safetensors").rename(folder / "draft.safetensors"))
    assert verdict(draft.save(), target).verdict == "fails"
    changes = " ".join(fix_checkpoint(draft.folder, tmp_path / "out", target, ["llama.cpp"]).changes)
    assert all(words in changes for words in ("draft_vocab_size: not set → 256", f"{IDS}: not set → [1, 4, 8]"))
    assert verdict(tmp_path / "out", target).verdict == "ok"


def test_launch_prints_the_conversions_and_the_server(draft, tmp_path):
    target = write_target(tmp_path / "big")
    assert launch_command(draft.save(), target, "llama.cpp", draft_tokens=4).command.split(" && ") == [
        f"python convert_hf_to_gguf.py {target} --outfile big.gguf",
        f"python convert_hf_to_gguf.py {draft.folder} --target-model-dir {target} --outtype bf16"
        " --outfile draft-eagle3.gguf",
        "llama-server -m big.gguf -md draft-eagle3.gguf --spec-type draft-eagle3 --spec-draft-n-max 4",
    ]


def test_two_ggufs_need_only_the_server(draft, tmp_path):
    draft_file = write_gguf(tmp_path / "d.gguf", converted(draft))
    target = write_gguf(tmp_path / "t.gguf", {}, architecture="qwen3", block_count=12)
    expected = f"llama-server -m {target} -md {draft_file} --spec-type draft-eagle3 --spec-draft-n-max 3"
    assert launch_command(draft_file, target, "llama_cpp").command == expected
