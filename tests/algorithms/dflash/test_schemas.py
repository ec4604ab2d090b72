"""The exported schemas and tensor table of DFlash and DSpark work without the library."""

import json

import pytest
from jsonschema import Draft202012Validator

from eagle3_spec.spec.paths import ABSENT
from testkit import ROOT
from testkit.block_cases import BLOCK_CASES
from testkit.block_drafts import GOLDEN_BLOCKS, BlockDraft
from tests.scripts.table_reader import DFLASH_TABLE, canonical, shapes

GOLDEN_DRAFTS = {path.name: BlockDraft.load(path) for path in sorted(GOLDEN_BLOCKS.iterdir()) if path.is_dir()}


def is_valid(config):
    name = "dflash-speculators" if "transformer_layer_config" in config else "dflash"
    return Draft202012Validator(json.loads((ROOT / "schemas" / name / "v1.json").read_text("utf-8"))).is_valid(config)


@pytest.mark.parametrize("name", GOLDEN_DRAFTS)
def test_the_schema_accepts_a_trainers_config(name):
    assert is_valid(GOLDEN_DRAFTS[name].config)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("specforge-dflash", {"dflash_config.mask_token_id": ABSENT}),
        ("specforge-dflash", {"block_size": ABSENT}),
        ("specforge-dflash", {"dflash_config.target_layer_ids": [1, 1]}),
        ("deepspec-dspark", {"markov_rank": -1}),
        ("speculators-dspark", {"mask_token_id": None}),
        ("speculators-dspark", {"aux_hidden_state_layer_ids": []}),
    ],
)
def test_the_schema_rejects_a_broken_config(name, changes):
    assert not is_valid(GOLDEN_DRAFTS[name].edited(changes).config)


def test_the_table_describes_each_trainers_tensors():
    for name, draft in (GOLDEN_DRAFTS | {name: case.trained for name, case in BLOCK_CASES.items()}).items():
        config = draft.config | draft.config.get("transformer_layer_config", {})
        stored = {canonical(key, DFLASH_TABLE): tuple(tensor.shape) for key, tensor in draft.tensors.items()}
        required, allowed = (shapes(config, which, stored, DFLASH_TABLE) for which in ("required", "allowed"))
        assert required.items() <= stored.items() <= allowed.items(), name
