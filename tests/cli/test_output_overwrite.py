"""`--output` replaces an earlier report, but never a model's weights or config."""

import json
import os

import pytest

from testkit.drafts import Draft
from testkit.engine_cases import write_target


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
    broken = Draft(tmp_path / "broken").set(hidden_size={"model_type": 1}).save()
    correct = Draft(tmp_path / "second-draft").save()
    for folder, expected_status in ((broken, 1), (correct, 0)):
        assert cli("validate", folder, "--format", form, "--output", tmp_path / "report")[0] == expected_status
    assert "second-draft" in (tmp_path / "report").read_text()


@pytest.mark.parametrize("output", ["target/config.json", "linked.json", "hard.json", "profile.json", "pyproject.toml"])
@pytest.mark.parametrize("way", ["flags", "settings", "command"])
def test_the_output_never_replaces_an_input(draft, tmp_path, cli, monkeypatch, output, way):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target").mkdir()
    write_target(tmp_path / "target")
    assert cli("profile", draft.save(), "--output=profile.json")[0] == 0
    (draft.folder / "config.json").rename("linked.json")
    (draft.folder / "config.json").symlink_to("../linked.json")
    os.link("target/config.json", "hard.json")
    settings = 'target = "target"\nprofile = "profile.json"\n' if way == "settings" else ""
    (tmp_path / "pyproject.toml").write_text(f"[tool.eagle3-spec]\n{settings}")
    flags = {"flags": ["--target=target"], "command": ["--command=vllm serve target"]}.get(way, [])
    before = (tmp_path / output).read_bytes()
    status, _, err = cli(
        "validate", "draft", *flags, *(["--profile=profile.json"] if flags else []), "--output", output
    )
    assert (status, (tmp_path / output).read_bytes()) == (2, before)
    assert "never written to" in err


def test_a_report_keeps_its_link_and_its_permissions(draft, tmp_path, cli):
    (report := tmp_path / "report.json").touch(0o600)
    (link := tmp_path / "latest.json").symlink_to(report)
    assert cli("validate", draft.save(), "--format=json", "--output", link)[0] == 0
    assert (link.is_symlink(), report.stat().st_mode & 0o777, json.loads(report.read_text())["ok"]) == (
        True,
        0o600,
        True,
    )
    assert cli("validate", draft.folder, "--output", os.devnull)[0] == 0
