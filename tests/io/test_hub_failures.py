"""A Hub that sends damage, nonsense or a trickle is never blamed on the draft, and never gives a pass."""

import os
import threading
import time

import pytest
from huggingface_hub import constants

from eagle3_spec import CannotCheckError
from eagle3_spec.io.sources import hubcache, hubcalls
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
    server.mishaps["model.safetensors"] = ["flip"] * 99
    status, _, err = cli(*arguments)
    assert (status, cached_weights(tmp_path), (tmp_path / "out").exists()) == (3, [], False)
    assert "model.safetensors arrived damaged" in err
    server.mishaps.clear()
    assert cli(*arguments)[0] == 0


def test_a_damaged_config_has_no_checksum_but_does_not_stay_either(server):
    server.mishaps["config.json"] = ["flip"] * 99
    assert "config.json arrived damaged" in validate(SOURCE, depth="values").incomplete
    server.mishaps.clear()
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


def test_a_damaged_file_in_the_cache_is_named_and_left_alone(server, tmp_path):
    assert validate(SOURCE, depth="values").ok
    (path,) = cached_weights(tmp_path)
    path.write_bytes(damaged := path.read_bytes()[:-999] + b"?" + path.read_bytes()[-998:])
    with pytest.raises(CannotCheckError, match=r"cached copy of model\.safetensors .* --force-download"):
        validate(SOURCE, depth="values")
    assert path.read_bytes() == damaged


def test_a_failure_in_hf_xet_is_tried_again(server, monkeypatch, cli):
    def download(*arguments, **options):
        if failures:
            raise RuntimeError(f"CAS service error: HTTP status {failures.pop()} for url (https://cas/x?sig=secret)")
        return real(*arguments, **options)

    real, failures = hubcache.hf_hub_download, [503] * 9
    monkeypatch.setattr(hubcache, "hf_hub_download", download)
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
def test_a_listing_of_wrong_types(server, change):
    listing = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]} | change if change else [1]
    server.mishaps["/api/"] = [listing]
    assert validate(SOURCE).ok
    server.mishaps["/api/"] = [listing] * 9
    with pytest.raises(CannotCheckError, match="Check HF_ENDPOINT"):
        validate(SOURCE)


@pytest.mark.parametrize("where", ["/api/", "config.json"])
def test_an_answer_that_drips_meets_a_deadline(server, monkeypatch, where):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    monkeypatch.setattr(hubcalls, "_SLOWEST_BYTES_A_SECOND", 10**9)
    server.mishaps[where] = ["drip"]
    with pytest.raises(CannotCheckError, match="still not complete"):
        validate(SOURCE)


def test_a_long_download_says_that_it_is_waiting(server, monkeypatch, caplog):
    def download(*arguments, **options):
        for _ in range(1000):  # as the client does when it waits out a rate limit
            time.sleep(0 if caplog.text else 0.01)
        return real(*arguments, **options)

    real = hubcache.hf_hub_download
    monkeypatch.setattr(hubcache, "hf_hub_download", download)
    source = HubSource(hubcalls.HubName(REPO), may_download=True)
    monkeypatch.setattr(hubcalls, "_FIRST_NOTICE", 0.01)
    source.path("model.safetensors")
    assert f"Still waiting for {REPO} from the Hub" in caplog.text


@pytest.mark.parametrize("inside", ["\x0b", "\x01", "\x7f", "é", "\u200b"])
def test_a_faulty_token_is_never_printed(server, cli, monkeypatch, inside):
    monkeypatch.setenv("HF_TOKEN", f"hf_secret{inside}secret")
    status, out, err = cli("validate", SOURCE, "--format=json")
    assert (status, "secret" in out + err, "Hub token" in err) == (3, False, True)


def test_a_thread_that_waits_on_the_hub_holds_up_no_other(server, tmp_path, monkeypatch):
    def stalled(*arguments):
        has_begun.set()
        waits.append(may_go_on.wait(20))
        return real(*arguments)

    real, has_begun, may_go_on, waits = HubSource._fetch, threading.Event(), threading.Event(), []
    monkeypatch.setattr(HubSource, "_fetch", stalled)
    thread = threading.Thread(target=validate, args=(SOURCE,))
    thread.start()
    assert has_begun.wait(20)
    assert found(Draft(tmp_path / "local").validate()) == []
    may_go_on.set()
    thread.join()
    assert all(waits)
