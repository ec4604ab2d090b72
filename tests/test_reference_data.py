"""Other people's configs and listings, and the drafts that the engines were run on."""

import json

import pytest

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.io.locate import locate
from eagle3_spec.spec.tensors.match import match_tensors
from eagle3_spec.spec.tensors.sizes import count_parameters
from eagle3_spec.spec.tensors.stored import StoredTensor
from testkit.drafts import found, validate

NORMS = ("input_layernorm", "post_attention_layernorm", "norm")
CAUSES = {
    "tensor-missing": [
        f"missing_{name}" for name in ("fc", "lm_head", *NORMS, *(f"{x}_proj" for x in ("q", "k", "o", "gate", "up")))
    ],
    "map-missing": ["missing_d2t"],
    "tensor-prefix": ["prefix_model", "prefix_module"],
    "tensor-shape": ["qkv_width_H", "fc_width_2H", "aux_count_eagle_config", "lm_head_rows_fewer", "d2t_short"],
    "weights-imply": [
        "head_dim_omitted",
        "kv_heads_config_more",
        "layers_config_more",
        "layers_config_fewer",
        "draft_vocab_absent",
        "draft_vocab_null",
    ],
    "flag-mismatch": ["fc_norm_tensors_no_flag", "input_norm_no_flag", "fc_bias"],
    "map-absolute": ["d2t_absolute"],
    "map-placeholder": ["d2t_zeros"],
    "non-finite": ["nan_weights"],
    "rope-conflict": ["rope_conflict"],
    "file-truncated": ["truncated_file"],
    "stray-weights": ["stray_file_sorts_after"],
    "shard-index": ["shard_missing"],
}


def read(path):
    return json.loads(path.read_text("utf-8"))


def test_each_case_that_both_engines_get_wrong_fails_with_its_cause(reference_data):
    expected = {name: [rule] for rule, names in CAUSES.items() for name in names}
    cases = reference_data / "engine-cases"
    wrong = {
        c["case"]
        for c in read(cases / "verdicts.json")
        if "loads" not in (c["sglang"]["verdict"], c["vllm"]["verdict"])
    }
    # The files alone do not show these.
    assert wrong - set(expected) == {"aux_id_out_of_range", "rope_theta_absent", "speculators_no_nbr_key"}
    assert {name: found(validate(cases / name), "error") for name in expected} == expected


def test_no_valid_variant_gets_an_error(reference_data):
    cases = reference_data / "engine-cases"
    variants = [cases / case["case"] for case in read(cases / "verdicts.json") if case["kind"] == "variant"]
    variants.append(reference_data / "golden" / "smollm2-draft")
    assert [path.name for path in variants if not validate(path, depth="forward").ok] == []


@pytest.mark.parametrize(("label", "has_errors"), [("ok", False), ("wrong", True)])
def test_corpus_configs_meet_their_labels(reference_data, label, has_errors):
    corpus = reference_data / "corpus"
    files = [item["file"] for item in read(corpus / "index.json") if item.get("verdict") == label]
    assert files
    assert [file for file in files if bool(validate(corpus / file).failures) != has_errors] == []


def test_no_look_alike_passes(reference_data):
    paths = [*reference_data.glob("corpus/not-eagle3/*"), *reference_data.glob("corpus/targets/*")]
    others = [path for path in paths if "dflash" not in path.stem and "dspark" not in path.stem]
    assert {path.stem for path in others if found(validate(path)) != ["not-eagle3"]} == {"peagle-qwen3-8b"}
    assert "parallel" in validate(reference_data / "corpus/not-eagle3/peagle-qwen3-8b.json").incomplete


def test_published_kimi_configs_meet_the_profile(reference_data):
    paths = list(reference_data.glob("corpus/drafts/kimi-k2-*"))
    assert [validate(path, profile="kimi-k2-instruct").ok for path in paths] == [True, True]


def test_complete_listings_match_the_table(reference_data):
    listings = [
        item for item in map(read, reference_data.glob("corpus/listings/*")) if item["complete"] and item["config"]
    ]
    assert len(listings) == 6
    for item in listings:
        spec = Checkpoint(locate(reference_data / "corpus" / item["config"]), False, None).from_config
        stored = {
            name: StoredTensor(name, t["dtype"] or "BF16", tuple(t["shape"]), "", 0)
            for name, t in item["tensors"].items()
        }
        layout = match_tensors(spec, stored, frozenset(), True)
        assert not (layout.missing or layout.unknown or layout.misnamed or layout.implied or layout.contradicted_flags)
        assert all(map(layout.fits, layout.tensors))
        counted, reported = count_parameters(spec, layout), item.get("reported", {})
        payload = sum(tensor.nbytes for tensor in layout.tensors.values())
        ours = {"elements": counted.total, "weights_without_maps": counted.weights, "payload_bytes": payload}
        assert all(reported[key] == value for key, value in ours.items() if key in reported)


def test_verdicts_equal_what_the_engines_did(reference_data):
    cases, names = reference_data / "engine-cases", {"error": "fails", "silent": "degrades", "loads": "ok"}
    differing = {}
    for case in read(cases / "verdicts.json"):
        ours = validate(cases / case["case"], target=cases / "_target").engines
        differing |= {
            (case["case"], key): ours[key].verdict for key in ours if ours[key].verdict != names[case[key]["verdict"]]
        }
    assert differing == {
        (case, key): "unknown" for case in ("rope_theta_absent", "extra_tensor") for key in ("sglang", "vllm")
    }


def test_a_good_draft_in_the_corpus_fails_against_its_target_only_if_no_engine_serves_it(reference_data):
    corpus = reference_data / "corpus"
    pairs = [
        item
        for item in read(corpus / "index.json")
        if item.get("verdict") == "ok" and str(item.get("target")).endswith(".json")
    ]
    assert len(pairs) > 20
    assert {
        item["file"]: errors
        for item in pairs
        if (errors := set(found(validate(corpus / item["file"], target=corpus / item["target"]), "error")))
    } == {
        # No engine serves these as they are: two name a class that no engine has, and one has four aux states.
        f"drafts/{name}.json": {"engine-verdict"}
        for name in ("specforge-deepseek-r1-mla", "torchspec-qwen3-8b-mla", "speculators-qwen3-235b-four-aux")
    }


def test_kimi_against_its_published_target(reference_data):
    corpus = reference_data / "corpus"
    report = validate(
        corpus / "drafts/kimi-k2-saved-form-specforge-pr476.json", target=corpus / "targets/kimi-k2-instruct.json"
    )
    assert [(item.verdict, item.taps) for item in report.engines.values()] == [("ok", [2, 30, 58])] * 2
    assert found(report, "warning") == []
