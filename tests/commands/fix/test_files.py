"""The files that `fix` writes: everything that a release needs, nothing private, and never a partial copy."""

import json
import os
import resource
import subprocess
import sys
import time

import torch
from safetensors.torch import load_file

from eagle3_spec import fix_checkpoint
from testkit.drafts import ATTENTION, DOWN, K, Q, V, validate
from testkit.hub_server import REPO
from tests.commands.fix.test_fix import contents
from tests.io.test_hub import hub  # noqa: F401


def test_weights_are_copied_byte_for_byte_and_other_files_are_kept(draft, tmp_path, cli):
    draft.change(DOWN, lambda t: t.T.contiguous().T).as_bin().save()
    (draft.folder / "README.md").write_text("A model card ![](assets/plot.png)")
    (draft.folder / "assets").mkdir()
    (draft.folder / "assets" / "plot.png").write_bytes(b"\x89PNG")
    (tmp_path / "secret").write_text("private")
    (draft.folder / "notes.txt").symlink_to(tmp_path / "secret")
    status, out, _ = cli("fix", draft.folder, tmp_path / "out")
    assert status == 0
    assert "pytorch_model.bin → model.safetensors" in out
    assert "notes.txt left out" in out
    assert set(contents(tmp_path / "out")) == {"README.md", "assets/plot.png", "config.json", "model.safetensors"}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), draft.tensors, atol=0, rtol=0)


def test_a_dry_run_prints_the_changes_and_writes_nothing(draft, tmp_path, cli):
    status, out, _ = cli("fix", draft.set(tie_word_embeddings=True).save(), tmp_path / "out", "--dry-run")
    assert status == 0
    assert "tie_word_embeddings: true → false" in out
    assert list(tmp_path.iterdir()) == [draft.folder]


def test_fix_never_writes_into_the_source_or_an_existing_folder(draft, tmp_path, cli):
    before = contents(draft.fuse(f"{ATTENTION}qkv_proj.weight", Q, K, V).save())
    (tmp_path / "empty").mkdir()
    for out in (draft.folder, draft.folder / "in", tmp_path / "empty"):
        assert cli("fix", draft.folder, out)[0] == 2
    assert contents(draft.folder) == before


def test_a_draft_on_the_hub_is_fixed_into_a_local_folder(hub, draft, tmp_path, cli):  # noqa: F811
    (draft.prefix("module.").save() / "README.md").write_text("A model card")
    assert cli("fix", f"hf://{REPO}", tmp_path / "out")[0] == 0
    assert (validate(tmp_path / "out").findings, contents(tmp_path / "out")["README.md"]) == ([], b"A model card")


def test_a_full_disk_leaves_no_partial_copy(draft, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    script = "import sys; sys.modules['torch'] = None; from eagle3_spec.cli import main; sys.exit(main())"
    command = [sys.executable, "-B", "-c", script, "fix", draft.save(), tmp_path / "out"]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 3
    assert "Cannot write" in result.stderr
    assert list(tmp_path.iterdir()) == [draft.folder]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_a_killed_process_leaves_no_partial_copy(draft, tmp_path):
    script = (
        "import os, sys; from eagle3_spec import cli; from eagle3_spec.commands import fix; write = fix._write_files;"
        "fix._write_files = lambda *args: (write(*args), os.kill(os.getpid(), 9)); cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", script, "fix", draft.save(), tmp_path / "out"]).returncode == -9
    assert not os.path.lexists(tmp_path / "out")
    deadline = time.monotonic() + 30
    while len(list(tmp_path.iterdir())) > 1 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(tmp_path.iterdir()) == [draft.folder]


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


def test_fix_copies_what_a_release_needs_and_lists_the_rest(draft, tmp_path):
    folder = draft.set(auto_map={"AutoModel": "modeling_draft.Draft"}, _name_or_path="/home/someone/run").save()
    for name, text in (NEEDED | dict.fromkeys([*PRIVATE, "../outside.png"], "secret")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    result = fix_checkpoint(folder, tmp_path / "release")
    assert contents(tmp_path / "release").keys() == {*NEEDED, "config.json", "model.safetensors"}
    folders = {"data/", "logs/", "wandb/", "checkpoint-5/", ".git/"}
    assert {*result.left_out} == folders | {name for name in PRIVATE if not name.startswith(tuple(folders))}
    assert all(name in str(result) for name in result.left_out)
    assert "someone" not in (tmp_path / "release" / "config.json").read_text()


def test_fix_copies_hf_quant_config(draft, tmp_path):
    settings = draft.nvfp4().config["quantization_config"]
    (draft.unset("quantization_config").save() / "hf_quant_config.json").write_text(
        json.dumps({"quantization": settings})
    )
    assert fix_checkpoint(draft.folder, tmp_path / "release", engines=["vllm"]).left_out == []
