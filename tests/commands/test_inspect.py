import json

import pytest

from eagle3_spec import inspect_checkpoint
from eagle3_spec.render.inspection import sheets_text
from eagle3_spec.render.terminal import Terminal
from testkit.drafts import ATTENTION, K, Q, V
from testkit.kimi import KIMI


@pytest.fixture
def kimis(tmp_path):
    for name, heads in (("kimi.json", 64), ("grouped.json", 8)):
        (tmp_path / name).write_text(json.dumps(KIMI | {"num_key_value_heads": heads}))
    return tmp_path / "kimi.json", tmp_path / "grouped.json"


def sheet(cli, source):
    return json.loads(cli("inspect", source, "--format=json")[1])


def test_kimi_figures(cli, kimis):
    result = sheet(cli, kimis[0])
    assert result["components"]["attention: key, value"] == 2 * 8192 * 14336
    assert sum(result["components"].values()) == result["parameters"]["total"] == 1_191_144_704
    assert result["kv_cache_bytes_per_token"] == 2 * 64 * 128 * 2
    assert (result["embedding"], result["aux_ids"]) == ("the target's", {"eagle_config": [2, 30, 58]})


def test_side_by_side_marks_only_the_differences(cli, kimis):
    marked = [line[2:].split("  ")[0] for line in cli("inspect", *kimis)[1].splitlines() if line.startswith("≠")]
    expected = ["num_key_value_heads", "attention: key, value", "total", "weights", "key/value cache"]
    assert [label for label in marked if label != "config.json"] == expected
    assert "| **num_key_value_heads** ≠ | 64 | 8 |" in cli("inspect", *kimis, "--format=markdown")[1]


def test_two_sheets_fit_80_columns_without_folding(kimis):
    sheets = [inspect_checkpoint(path) for path in kimis]
    narrow, unlimited = (sheets_text(sheets, Terminal(width)).splitlines() for width in (80, None))
    assert max(map(len, narrow)) <= 80
    assert len(narrow) == len(unlimited)


def test_a_folder_shows_what_is_stored(draft, cli):
    result = sheet(cli, draft.embedding().fuse(f"{ATTENTION}qkv_proj.weight", Q, K, V).save())
    assert result["files"] == {path.name: path.stat().st_size for path in draft.folder.iterdir()}
    assert (result["embedding"], result["components"]["attention: key, value"]) == ("its own", 2 * 32 * 128)


def test_mla_caches_its_latent(draft, cli):
    assert sheet(cli, draft.mla().save())["kv_cache_bytes_per_token"] == (20 + 8) * 2


def test_a_broken_draft_is_shown_with_a_word_of_warning(draft, cli):
    assert "finds 1 error" in cli("inspect", draft.drop(Q).save())[1]
    status, _, err = cli("inspect", draft.set(architectures=["MedusaModel"]).save())
    assert status == 1
    assert "Medusa" in err


@pytest.mark.parametrize(
    ("tp", "weights", "per_token"),
    [
        # fc and the norms whole, then q, o, the MLP and the head, then k and v, in 2 bytes; d2t in 8.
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


def test_the_sheet_says_if_the_draft_does_not_split(cli, draft):
    assert "3, which the draft does not split over" in cli("inspect", draft.save(), "--tp", "3")[1]
