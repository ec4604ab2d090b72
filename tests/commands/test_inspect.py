"""`inspect` describes a draft's architecture, parameters and memory use."""

import json

import pytest

from eagle3_spec import inspect_checkpoint
from eagle3_spec.render.inspection import sheets_text
from eagle3_spec.render.terminal import Terminal
from testkit.drafts import ATTENTION, K, Q, V
from testkit.kimi import KIMI


@pytest.fixture
def kimi_configs(tmp_path):
    """Return the paths of two Kimi draft configs that differ only in num_key_value_heads."""
    for name, heads in (("kimi.json", 64), ("grouped.json", 8)):
        (tmp_path / name).write_text(json.dumps(KIMI | {"num_key_value_heads": heads}))
    return tmp_path / "kimi.json", tmp_path / "grouped.json"


def inspect_json(cli, source):
    return json.loads(cli("inspect", source, "--format=json")[1])


def test_the_parameter_counts_and_cache_size_of_the_kimi_draft(cli, kimi_configs):
    result = inspect_json(cli, kimi_configs[0])
    assert result["components"]["attention: key, value"] == 2 * 8192 * 14336
    assert sum(result["components"].values()) == result["parameters"]["total"] == 1_191_144_704
    assert result["kv_cache_bytes_per_token"] == 2 * 64 * 128 * 2
    assert (result["embedding"], result["aux_ids"]) == ("the target's", {"eagle_config": [2, 30, 58]})


def test_side_by_side_marks_only_the_differences(cli, kimi_configs):
    marked = [line[2:].split("  ")[0] for line in cli("inspect", *kimi_configs)[1].splitlines() if line.startswith("≠")]
    expected = ["num_key_value_heads", "attention: key, value", "total", "weights", "KV cache"]
    assert [label for label in marked if label != "config.json"] == expected
    assert "| **num_key_value_heads** ≠ | 64 | 8 |" in cli("inspect", *kimi_configs, "--format=markdown")[1]


def test_two_drafts_fit_in_80_columns_without_wrapping(kimi_configs):
    sheets = [inspect_checkpoint(path) for path in kimi_configs]
    narrow, unlimited = (sheets_text(sheets, Terminal(width)).splitlines() for width in (80, None))
    assert max(map(len, narrow)) <= 80
    assert len(narrow) == len(unlimited)


def test_a_folder_is_described_from_its_stored_tensors(draft, cli):
    result = inspect_json(cli, draft.embedding().fuse(f"{ATTENTION}qkv_proj.weight", Q, K, V).save())
    assert result["files"] == {path.name: path.stat().st_size for path in draft.folder.iterdir()}
    assert (result["embedding"], result["components"]["attention: key, value"]) == ("its own", 2 * 32 * 128)


def test_the_cache_of_an_mla_draft_holds_the_latent_vector(draft, cli):
    assert inspect_json(cli, draft.mla().save())["kv_cache_bytes_per_token"] == (20 + 8) * 2


def test_a_draft_with_an_error_is_described_with_a_warning(draft, cli):
    assert "1 error, which" in cli("inspect", draft.drop(Q).save())[1]
    status, _, err = cli("inspect", draft.set(architectures=["MedusaModel"]).save())
    assert status == 1
    assert "Medusa" in err


@pytest.mark.parametrize(
    ("tp", "weights", "per_token"),
    [
        # 2 bytes × (fc and the norms, which never split + q, o, the MLP and lm_head + k and v), plus 512 for d2t.
        (1, 2 * (12544 + 34816 + 8192) + 512, 128),
        (2, 2 * (12544 + 34816 // 2 + 8192 // 2) + 512, 64),
        (4, 2 * (12544 + 34816 // 4 + 8192 // 2) + 512, 64),
    ],
)
def test_the_memory_on_each_gpu(draft, tp, weights, per_token):
    for source in (draft.save(), draft.folder / "config.json"):
        memory = inspect_checkpoint(source, tp=tp, cached_tokens=1000).memory
        assert (memory.weights_bytes, memory.cache_bytes) == (weights, 1000 * per_token)
        assert (memory.total_bytes, memory.splits) == (weights + 1000 * per_token, True)


def test_every_gpu_holds_the_whole_latent_cache(draft):
    assert inspect_checkpoint(draft.mla().save(), tp=4, cached_tokens=10).memory.cache_bytes == 10 * (20 + 8) * 2


def test_inspect_says_if_the_draft_cannot_split_over_the_gpus(cli, draft):
    assert "3, but the draft cannot be split over" in cli("inspect", draft.save(), "--tp", "3")[1]
