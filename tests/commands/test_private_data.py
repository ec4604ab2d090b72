"""No command publishes a private file, prints a secret or destroys a model's file."""

import json

import pytest

from eagle3_spec import UsageError, fix_checkpoint, validate_checkpoint
from testkit.drafts import Draft

CARD = """![plot](assets/plot%201.png "title") <img src="./logo.svg"> [log](logs/train.log) ![](../outside.png)"""
NEEDED = {
    "README.md": CARD,
    "LICENSE": "",
    "NOTICE.txt": "",
    "assets/plot 1.png": "",
    "logo.svg": "",
    "tokenizer.json": "{}",
    "tiktoken.model": "",
    "chat_template.jinja": "",
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_own.Own", null]}}',
    "tokenization_own.py": "from .tool_format import encode",
    "tool_format.py": "",
    "modeling_draft.py": "from . import layers",
    "layers.py": "import os, sizes as s\nfrom .parts.norm import (\n    Norm,\n)",
    "sizes.py": "",
    "parts/__init__.py": "",
    "parts/norm.py": "from ..shared import *",
    "shared.py": "",
}
PRIVATE = [
    *(".env", "train_command.txt", "run.yaml", "train.py", "token", "data/train.jsonl", "logs/train.log"),
    *("wandb/run-1/config.yaml", "assets/dashboard.png", "training_state.pt", "trainer_state.json", "license_key.txt"),
    *("checkpoint-5/README.md", "checkpoint-5/optimizer.pt", ".git/config", "tokenizer_training_data.txt"),
]


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_fix_copies_what_a_release_needs_and_lists_the_rest(draft, tmp_path):
    folder = draft.set(auto_map={"AutoModel": "modeling_draft.Draft"}, _name_or_path="/home/someone/run").save()
    for name, text in (NEEDED | dict.fromkeys([*PRIVATE, "../outside.png"], "secret")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    result = fix_checkpoint(folder, tmp_path / "release")
    assert files_in(tmp_path / "release") == {*NEEDED, "config.json", "model.safetensors"}
    folders = {"data/", "logs/", "wandb/", "checkpoint-5/", ".git/"}
    assert {*result.left_out} == folders | {name for name in PRIVATE if not name.startswith(tuple(folders))}
    assert all(name in str(result) for name in result.left_out)
    assert "someone" not in (tmp_path / "release" / "config.json").read_text()


def test_fix_keeps_the_quantisers_side_file(draft, tmp_path):
    settings = draft.nvfp4().config["quantization_config"]
    (draft.unset("quantization_config").save() / "hf_quant_config.json").write_text(
        json.dumps({"quantization": settings})
    )
    assert fix_checkpoint(draft.folder, tmp_path / "release", engines=["vllm"]).left_out == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("config.json", "config.json"),
        ("config.json", "qwen3-eagle3.json"),
        ("config.json", "backup.txt"),
        ("model.safetensors", "model.safetensors"),
        ("model.safetensors", "MODEL.GGUF"),
        ("model.safetensors", "weights.bak"),
    ],
)
@pytest.mark.parametrize("through_link", [False, True])
def test_output_never_replaces_weights_or_a_config(draft, tmp_path, cli, source, name, through_link):
    data = (draft.save() / source).read_bytes()
    (tmp_path / name).write_bytes(data)
    (tmp_path / "report.json").symlink_to(tmp_path / name)
    status, _, err = cli("validate", "--output", tmp_path / ("report.json" if through_link else name), draft.folder)
    assert (status, "would replace" in err, (tmp_path / name).read_bytes()) == (2, True, data)


@pytest.mark.parametrize("form", ["text", "json", "sarif", "junit", "markdown"])
def test_output_replaces_an_earlier_report(tmp_path, cli, form):
    broken, sound = (
        Draft(tmp_path / "broken").set(hidden_size={"model_type": 1}).save(),
        Draft(tmp_path / "sound").save(),
    )
    assert [
        cli("validate", folder, "--format", form, "--output", tmp_path / "report")[0] for folder in (broken, sound)
    ] == [1, 0]
    assert "sound" in (tmp_path / "report").read_text()


SECRETS = [
    "{serve} --api-key one 'SECRET$x'",
    "{serve} --api-key=SECRET$x",
    "{serve} --served-model-name one 'SECRET$x'",
    "{serve} --enable-auth 'SECRET`x`'",
    "{serve} --dtype 'auto --api-key SECRET'",
    "HF_TOKEN=SECRET {serve} --hf-token SECRET",
    "vllm serve --api-key one SECRET --speculative-config '{config}'",
    "vllm serve --api-key one SECRET/abc --speculative-config '{config}'",
    "vllm serve --header one SECRET --speculative-config '{config}'",
    "vllm serve '{target} --api-key SECRET' --speculative-config '{config}'",
    "vllm serve https://user:SECRET@localhost/model?token=SECRET --speculative-config '{config}'",
    "vllm serve {target} --speculative-config '{{\"model\": 1}} --api-key SECRET'",
    "{serve} --api-key -SECRET",
    "{serve} --api-kee SECRET --api-key:SECRET --port SECRET",
    "{serve} \\ \n --api-key=SECRET",
    "KEY=SECRET; {serve} -tp $KEY",
    "vllm serve --hf-token one SECRET --speculative-config '{config}'",
    "command: [vllm, serve, --api-key, SECRET",
    "sglang serve {target} --speculative-draft-attention-backend 'a --api-key SECRET'",
    "sglang serve {target} --api-key one 'SECRET$x' --speculative-algorithm EAGLE3",
]


@pytest.mark.parametrize("line", SECRETS)
@pytest.mark.parametrize("form", ["text", "json"])
def test_no_output_prints_a_secret_from_a_command(draft, target, cli, line, form):
    config = json.dumps({"method": "eagle3", "model": str(draft.save()), "num_speculative_tokens": 3})
    line = line.format(serve=f"vllm serve {target} --speculative-config '{config}'", config=config, target=target)
    _, out, err = cli("validate", draft.folder, "--command", line, "--format", form)
    assert (bool(out + err), "SECRET" in out + err) == (True, False)


def test_a_command_that_lost_its_quotes_prints_no_secret(cli):
    status, _, err = cli("validate", "--command", "vllm", "serve", "model", "--api-key", "SECRET", "--hf-token=SECRET")
    assert (status, "--api-key" in err, "SECRET" in err) == (2, True, False)
    with pytest.raises(UsageError, match=r"not a list.$"):
        validate_checkpoint(command=["vllm", "serve", "--api-key", "SECRET"])


@pytest.mark.parametrize("end", [",}", ', "model": "$DRAFT}'])
def test_a_speculative_config_that_cannot_be_read_is_not_printed(cli, draft, target, end):
    command = f"""vllm serve {target} --speculative-config '{{"hf_token": "sesame"{end}'"""
    status, out, err = cli("validate", draft.save(), "--command", command)
    assert (status != 0, "--speculative-config" in out + err, "sesame" in out + err) == (True, True, False)
