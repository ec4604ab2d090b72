"""Reading from the Hub, with the real huggingface_hub client and a local HTTP server."""

import json
import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants, parse_hf_uri

from eagle3_spec import CannotCheckError, UsageError, draft_config, fix_checkpoint
from eagle3_spec.io.sources import hubcalls
from eagle3_spec.io.sources.hubname import HubName, parse_hub_name
from testkit.drafts import Draft, Q, found, only, validate
from testkit.engine_cases import write_target
from testkit.hub_server import COMMIT, REPO, Hub
from testkit.kimi import KIMI, write_sparse_kimi

SOURCE = f"hf://{REPO}"


@pytest.fixture
def hub(draft, tmp_path, monkeypatch):
    with Hub(draft.save()) as server:
        # The client reads its environment once, on import.
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hubcalls, "_FIRST_RETRY_DELAY", 0)
        yield server


def cached_weights(tmp_path):
    return list(tmp_path.glob("cache/*/snapshots/*/*.safetensors"))


@pytest.mark.parametrize(
    "source",
    [
        SOURCE,
        REPO,
        f"{SOURCE}/",
        f"{SOURCE}@refs/pr/1",
        f"{REPO}@{COMMIT}",
        "{}/org/draft/tree/main",
        "{}/org/draft/blob/main/model.safetensors?x",
    ],
)
def test_each_way_of_naming_a_repository(hub, tmp_path, source):
    report = validate(source.format(hub.url))
    assert (report.ok, report.depth, report.revision) == (True, "structure", COMMIT)
    assert all(COMMIT in path for path in hub.requests if "/resolve/" in path)
    assert cached_weights(tmp_path) == []


@pytest.mark.parametrize("sizes", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.as_bin().poke("d2t", 0, -5),
        lambda d: d.sharded().drop(Q),
        lambda d: d.rewrite("model.safetensors", lambda raw: raw[:-9]),
        lambda d: d.rewrite("model.safetensors", lambda raw: b""),
    ],
)
def test_the_hub_gives_the_same_findings_as_a_folder(hub, draft, change, sizes):
    local = change(draft).validate(depth="structure")
    hub.sizes = sizes
    assert validate(SOURCE).findings == local.findings != []


def test_depth_structure_transfers_under_1_mb_for_a_full_size_draft(hub, draft):
    write_sparse_kimi(draft.folder)
    report = validate(SOURCE, profile="kimi-k2-instruct")
    assert (report.ok, report.parameters.stored) == (True, 1_191_144_704)
    assert 32_000 * 8 + 163_840 < hub.sent < 1_000_000
    print(f"The server sent {hub.sent:,} bytes in {len(hub.requests)} requests.")


def test_deeper_checks_fill_the_cache_which_then_works_offline(hub, draft, tmp_path, monkeypatch):
    draft.sharded().save()
    assert validate(SOURCE, depth="forward").ok
    assert len(cached_weights(tmp_path)) == 2
    hub.requests.clear()
    assert validate(SOURCE, depth="values").ok
    assert len(hub.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (validate(SOURCE, depth="values").ok, validate(SOURCE).revision, len(hub.requests)) == (True, COMMIT, 1)
    cached_weights(tmp_path)[0].unlink()
    assert found(validate(SOURCE)) == []
    assert "offline" in validate(SOURCE).incomplete
    with pytest.raises(CannotCheckError, match="not in the Hub's cache"):
        validate("hf://org/other")


def test_a_server_that_ignores_range(hub, tmp_path):
    hub.ranges = False
    with pytest.raises(CannotCheckError, match="ignores Range"):
        validate(SOURCE)
    assert cached_weights(tmp_path) == []
    assert validate(SOURCE, depth="values").ok


def test_a_gated_repository_needs_the_login(hub, cli, monkeypatch):
    hub.token = "hf_test"
    status, _, err = cli("validate", SOURCE)
    assert status == 3
    assert "gated" in err
    assert len([path for path in hub.requests if "resolve" in path]) == 1
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert cli("validate", SOURCE)[0] == 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("hf://org/absent", "not found"),
        ("org/absent", "does not exist as a path"),
        (f"{SOURCE}@v9", "no revision v9"),
        ("hf://org", "is not the address of a model repository"),
        (f"{SOURCE}@../x", "is not the address of a model repository"),
    ],
)
def test_a_missing_repository_is_a_usage_error(hub, source, words):
    with pytest.raises(UsageError, match=words):
        validate(source)


@pytest.mark.parametrize("path_part", ["/api/", "model.safetensors"])
@pytest.mark.parametrize(
    ("error", "words"), [(429, "HTTP 429"), (503, "HTTP 503"), ("cut", "was cut"), ("hang", "timed out")]
)
def test_retries_are_bounded_and_end_in_a_clear_message(hub, monkeypatch, path_part, error, words):
    if error == "hang":
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.4)
    hub.errors[path_part] = [error]
    assert validate(SOURCE).ok
    hub.errors[path_part] = [error] * 10
    with pytest.raises(CannotCheckError, match=words):
        validate(SOURCE)
    assert len(hub.errors[path_part]) == 10 - hubcalls.ATTEMPTS


def test_a_login_page_in_place_of_the_listing(hub):
    hub.errors["/api/"] = ["html"] * 10
    with pytest.raises(CannotCheckError, match="not a repository listing"):
        validate(SOURCE)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(("error", "words"), [("html", "HTML page"), (404, "does not serve")])
def test_a_bad_response_for_a_listed_file_is_not_blamed_on_the_draft(hub, file, error, words):
    hub.errors[file] = [error] * 10
    with pytest.raises(CannotCheckError, match=words):
        validate(SOURCE)


def test_a_failed_download_leaves_the_run_incomplete(hub):
    hub.errors["model.safetensors"] = [None] * 3 + [403] * 10
    report = validate(SOURCE, depth="forward")
    assert not report.ok
    assert found(report) == []
    assert "tensor-shape" in report.passed
    assert "non-finite" not in report.passed


def test_a_full_model_is_recognised_without_a_download(hub, draft, tmp_path):
    draft.tensors = {f"model.layers.{index}.mlp.up_proj.weight": torch.ones(2, 2) for index in range(3)}
    draft.ids().unset("draft_vocab_size").set(architectures=["LlamaForCausalLM"], num_hidden_layers=3).save()
    assert "full model" in only(validate(SOURCE, depth="forward")).message
    assert cached_weights(tmp_path) == []


def test_a_real_full_model_through_the_real_client(tmp_path):
    command = [sys.executable, "-m", "eagle3_spec", "validate", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run(
        [*command, "--depth=values", "--format=json"], capture_output=True, text=True, env=environment
    )
    if result.returncode in (2, 3) and "Hub" in result.stderr:
        pytest.skip(result.stderr)
    (finding,) = json.loads(result.stdout)["findings"]
    assert result.returncode == 1
    assert "a full model" in finding["message"]
    assert list(tmp_path.rglob("*.safetensors")) == []


def test_the_url_of_another_file_checks_that_file(hub, draft):
    (draft.folder / "other.json").write_text(json.dumps(draft.config | {"num_key_value_heads": 3}))
    (draft.folder / "README.md").write_text("# A draft")
    report = validate(f"{hub.url}/{REPO}/blob/main/other.json")
    assert (report.depth, only(report).rule, only(report).file) == ("config", "head-counts", "other.json")
    assert only(validate(f"{hub.url}/{REPO}/raw/main/other.json")).file == "other.json"
    for page in ("config.json", "README.md"):
        report = validate(f"{hub.url}/{REPO}/blob/main/{page}")
        assert (report.depth, report.ok) == ("structure", True)


def test_the_trial_run_of_fix_reads_no_range_twice(hub, draft):
    write_sparse_kimi(draft.folder, KIMI | {"tie_word_embeddings": True, "eagle_config": None})
    assert "`eagle3-spec fix DRAFT COPY`" in validate(SOURCE).findings[0].hint
    assert hub.sent < 500_000


@pytest.mark.parametrize(("subfolder", "name"), [("", REPO), ("inner", None)])
def test_only_a_whole_repository_is_named_as_the_verifier(hub, draft, tmp_path, subfolder, name):
    write_target(draft.folder / subfolder)
    target = f"{SOURCE}/{subfolder}"
    local = Draft(tmp_path / "local").speculators(norm_before_residual=False)
    assert draft_config(target, trainer="speculators")["speculators_config"]["verifier"]["name_or_path"] == name
    local.config["speculators_config"]["verifier"]["name_or_path"] = "/data/target"
    fix_checkpoint(local.save(), tmp_path / "out", target, ["vllm"])
    verifier = json.loads((tmp_path / "out/config.json").read_text())["speculators_config"]["verifier"]
    assert verifier["name_or_path"] == (name or "/data/target")


@pytest.mark.parametrize(
    "uri",
    [
        "hf://org/name@v1/sub",
        "hf://models/org/name",
        "hf://models/org/name@v1/a/b.gguf",
        "hf://org/name@refs/pr/3/sub",
        "hf://org/name@feature%2Fx/sub",
        "hf://org/name/sub",
    ],
)
def test_a_uri_has_the_same_meaning_as_in_huggingface_hub(uri):
    name = parse_hub_name(uri)
    parsed = parse_hf_uri(uri)
    assert (name.repo, name.revision, name.file or "") == (parsed.id, parsed.revision or "main", parsed.path_in_repo)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/name@feature/x", HubName("org/name", "feature/x", bare=True)),
        ("models/name", HubName("models/name", bare=True)),
        ("hf://org/name/sub/dir@feature/x", HubName("org/name", "feature/x", "sub/dir")),
        ("hf://org/name/@feature%2Fx", HubName("org/name", "feature/x")),
        ("https://www.huggingface.co/org/name/commit/abc", HubName("org/name", "abc")),
        ("https://hf.co/org/name/tree/refs%2Fpr%2F1/commit/x", HubName("org/name", "refs/pr/1", "commit/x")),
        ("../name", None),
        ("org/a--b", None),
        ("org/name/sub", None),
    ],
)
def test_forms_beyond_the_uri_syntax_of_huggingface_hub(text, expected):
    assert parse_hub_name(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/org/name",
        "hf://org/name@%2Fx",
        "hf://org/name/../x",
        "https://example.com/org/name?token=secret",
        "https://user:secret@huggingface.co/org/name",
    ],
)
def test_an_address_that_is_not_a_model_is_rejected_without_its_credentials(text):
    with pytest.raises(UsageError, match="is not the address of a model repository") as raised:
        parse_hub_name(text)
    assert "secret" not in str(raised.value)
