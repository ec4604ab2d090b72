"""`--output` replaces an earlier report, but never a model's weights or config."""

import pytest

from testkit.drafts import Draft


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
