"""If the Hub sends damaged data, invalid responses or data very slowly, the draft neither passes nor fails."""

import os
import threading
import time

import pytest
from huggingface_hub import constants

from eagle3_spec import CannotCheckError
from eagle3_spec.io.sources import hub as hub_module
from eagle3_spec.io.sources import hubcalls
from eagle3_spec.io.sources.hub import HubSource
from testkit.drafts import Draft, found, validate
from testkit.hub_server import COMMIT, REPO
from tests.io.test_hub import SOURCE, cached_weights, hub  # noqa: F401


@pytest.fixture
def server(hub):  # noqa: F811
    hub.checksums = True
    return hub


@pytest.mark.parametrize("command", ["validate --depth=values {0}", "fix {0} {1}", "diff {0} {0}"])
def test_a_damaged_download_gives_no_result_and_does_not_stay_in_the_cache(server, cli, tmp_path, command):
    arguments = command.format(SOURCE, tmp_path / "out").split()
    server.errors["model.safetensors"] = ["flip"] * 99
    status, _, err = cli(*arguments)
    assert (status, cached_weights(tmp_path), (tmp_path / "out").exists()) == (3, [], False)
    assert "model.safetensors arrived damaged" in err
    server.errors.clear()
    assert cli(*arguments)[0] == 0


def test_a_damaged_config_is_removed_from_the_cache_although_it_has_no_checksum(server):
    server.errors["config.json"] = ["flip"] * 99
    assert "config.json arrived damaged" in validate(SOURCE, depth="values").incomplete
    server.errors.clear()
    assert validate(SOURCE, depth="values").ok


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_cached_file_of_a_subfolder_that_changes_gives_no_result(server, draft, tmp_path, monkeypatch, is_offline):
    Draft(draft.folder / "inner").save()
    assert validate(f"{SOURCE}/inner", depth="values").ok
    (path,) = tmp_path.glob("cache/*/snapshots/*/inner/*.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(CannotCheckError, match="changed while it was read"):
        validate(f"{SOURCE}/inner", depth="values", progress=lambda *_: os.utime(path, (0, 0)))


def test_a_token_file_in_utf_16(server, tmp_path):
    (tmp_path / "token").write_text("hf_secret", "utf-16")
    with pytest.raises(CannotCheckError, match="Hub token"):
        validate(SOURCE)


def test_a_damaged_file_in_the_cache_is_reported_and_not_deleted(server, tmp_path):
    assert validate(SOURCE, depth="values").ok
    (path,) = cached_weights(tmp_path)
    path.write_bytes(damaged := path.read_bytes()[:-999] + b"?" + path.read_bytes()[-998:])
    with pytest.raises(CannotCheckError, match=r"cached copy of model\.safetensors .* --force-download"):
        validate(SOURCE, depth="values")
    assert path.read_bytes() == damaged


def test_a_failure_in_hf_xet_is_retried(server, monkeypatch, cli):
    def download(*arguments, **options):
        if failures:
            raise RuntimeError(f"CAS service error: HTTP status {failures.pop()} for url (https://cas/x?sig=secret)")
        return real(*arguments, **options)

    real = hub_module.hf_hub_download
    failures = [503] * 9
    monkeypatch.setattr(hub_module, "hf_hub_download", download)
    status, _, err = cli("validate", SOURCE, "--depth=values")
    assert (status, "503" in err, "secret" in err, "report it" in err) == (3, True, False, False)
    failures[:] = [503]
    assert cli("validate", SOURCE, "--depth=values")[0] == 0


@pytest.mark.parametrize(
    "change",
    [
        {"sha": 5},
        {"siblings": 5},
        {"siblings": {}},
        {"siblings": ["config.json"]},
        {"siblings": [{"rfilename": 5}]},
        {"siblings": [{"rfilename": "config.json", "size": "12"}]},
        {"siblings": [{"rfilename": "config.json", "size": -1}]},
        {"siblings": [{"rfilename": "config.json", "lfs": "yes"}]},
        None,
    ],
)
def test_a_listing_with_wrong_types_is_retried_and_then_reported(server, change):
    listing = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]} | change if change else [1]
    server.errors["/api/"] = [listing]
    assert validate(SOURCE).ok
    server.errors["/api/"] = [listing] * 9
    with pytest.raises(CannotCheckError, match="Check HF_ENDPOINT"):
        validate(SOURCE)


@pytest.mark.parametrize("path_part", ["/api/", "config.json"])
def test_a_very_slow_response_stops_at_the_deadline(server, monkeypatch, path_part):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    monkeypatch.setattr(hubcalls, "_MIN_BYTES_PER_SECOND", 10**9)
    server.errors[path_part] = ["drip"]
    with pytest.raises(CannotCheckError, match="still not complete"):
        validate(SOURCE)


def test_a_long_download_says_that_it_is_waiting(server, monkeypatch, caplog):
    def download(*arguments, **options):
        for _ in range(1000):  # as the client does when it waits out a rate limit
            time.sleep(0 if caplog.text else 0.01)
        return real(*arguments, **options)

    real = hub_module.hf_hub_download
    monkeypatch.setattr(hub_module, "hf_hub_download", download)
    source = HubSource(hubcalls.HubName(REPO), may_download=True)
    monkeypatch.setattr(hubcalls, "_FIRST_NOTICE", 0.01)
    source.path("model.safetensors")
    assert f"Still waiting for {REPO} from the Hub" in caplog.text


@pytest.mark.parametrize("character", ["\x0b", "\x01", "\x7f", "é", "\u200b"])
def test_a_malformed_token_is_never_printed(server, cli, monkeypatch, character):
    monkeypatch.setenv("HF_TOKEN", f"hf_secret{character}secret")
    status, out, err = cli("validate", SOURCE, "--format=json")
    assert (status, "secret" in out + err, "Hub token" in err) == (3, False, True)


def test_a_thread_that_waits_for_the_hub_does_not_block_other_threads(server, tmp_path, monkeypatch):
    def stalled(*arguments):
        has_started.set()
        waits.append(may_continue.wait(20))
        return real(*arguments)

    real = HubSource._fetch
    has_started, may_continue = threading.Event(), threading.Event()
    waits = []
    monkeypatch.setattr(HubSource, "_fetch", stalled)
    thread = threading.Thread(target=validate, args=(SOURCE,))
    thread.start()
    assert has_started.wait(20)
    assert found(Draft(tmp_path / "local").validate()) == []
    may_continue.set()
    thread.join()
    assert all(waits)
