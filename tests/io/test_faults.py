"""Files that cannot be read: placeholders, truncated downloads, missing permissions and oversized input."""

import json
import os
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from testkit.drafts import Draft, found, only, validate

CONFIG, WEIGHTS, BIN, INDEX = "config.json", "model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS, BIN])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><p>", "HTML"),
    ],
)
def test_a_placeholder_file_is_reported(draft, file, content, words):
    finding = only((draft.as_bin() if file == BIN else draft).rewrite(file, lambda _: content).validate())
    assert (finding.rule, finding.file) == ("file-placeholder", file)
    assert words in finding.message


@pytest.mark.parametrize("kept", [3, 100, 5000])
@pytest.mark.parametrize("file", [WEIGHTS, BIN])
def test_a_truncated_download_is_reported(draft, file, kept):
    (draft.as_bin() if file == BIN else draft).rewrite(file, lambda raw: raw[: kept + (file == BIN)])
    report = draft.validate(depth="forward")
    assert found(report) == ["file-truncated"]
    assert "non-finite" not in report.passed


def test_a_pipe_is_not_opened(draft):
    draft.remove(WEIGHTS).then(lambda folder: os.mkfifo(folder / WEIGHTS))
    assert "not a regular file" in only(draft.validate()).message


def test_a_file_without_read_permission_is_reported(draft, monkeypatch):
    folder, real = draft.save(), type(draft.folder).open

    def refuse(path, *arguments):  # root may read any file, whatever its mode
        if path.name == WEIGHTS:
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments)

    monkeypatch.setattr(type(folder), "open", refuse)
    assert only(validate(folder)).message == f"{WEIGHTS} cannot be read: Permission denied."


def test_unusual_paths_and_cache_links_give_no_findings(tmp_path):
    folder, snapshot = Draft(tmp_path / "blobs é").save(), tmp_path / "snap shot"
    snapshot.mkdir()
    for number, name in enumerate((CONFIG, WEIGHTS)):
        (snapshot / name).symlink_to((folder / name).rename(folder / str(number)))
    (snapshot / f"._{WEIGHTS}").write_bytes(b"\0\5\26\7")
    for source in (snapshot, f"{snapshot}/", snapshot / WEIGHTS):
        assert validate(source, depth="forward").findings == []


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
def test_input_over_a_limit_is_rejected(draft, write, words):
    finding = only(draft.then(write).validate())
    assert finding.rule == "limit-exceeded"
    assert words in finding.message


def test_64_levels_are_within_the_limit(draft):
    assert draft.set(deep=json.loads("[" * 63 + "]" * 63)).validate().findings == []
