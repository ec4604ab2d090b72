"""The tensor table, the torch model and `synth` agree, and any damage to a required tensor is reported."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from eagle3_spec.algorithms.eagle3.config import ConfigV2
from eagle3_spec.cli import main
from testkit.drafts import CONFIG, Draft, found, validate
from testkit.engine_cases import ENGINES
from tests.strategies import JSON, valid_configs


@contextmanager
def synthesised(config):
    """Yield a `Draft` with the tensors that `synth` writes for this config."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "given.json").write_text(json.dumps(config))
        assert main(["synth", f"{scratch}/made", "--config", f"{scratch}/given.json"]) == 0
        draft = Draft(Path(scratch, "copy"))
        draft.config, draft.tensors = config, load_file(f"{scratch}/made/model.safetensors")
        yield draft


def required_names(draft):
    """Return a strategy that picks the name of one of the draft's required tensors."""
    optional = {"t2d"}
    if draft.config["draft_vocab_size"] == draft.config["vocab_size"]:
        optional.add("lm_head.weight")
    return st.sampled_from(sorted(set(draft.tensors) - optional))


def failing_tensors(report):
    """Check that the report fails, and return the tensors that its failures name."""
    assert not report.ok
    return {name for finding in report.failures for name in finding.tensors}


@given(valid_configs())
def test_table_model_and_synth_agree(config):
    with synthesised(config) as draft:
        report = draft.validate(depth="forward")
        assert found(report, "error") == []
        assert report.parameters.total == sum(tensor.numel() for tensor in draft.tensors.values())
        assert report.forward.weights == sum(t.numel() for t in draft.tensors.values() if t.is_floating_point())
        assert validate(draft.folder / "config.json").parameters.total == report.parameters.total


@given(valid_configs(), st.data())
def test_a_dropped_tensor_is_caught(config, data):
    with synthesised(config) as draft:
        name = data.draw(required_names(draft))
        assert name in failing_tensors(draft.drop(name).validate(depth="structure"))


@given(valid_configs(), st.data(), st.sampled_from(["x{}", "{}_old", "net.{}", "{}.0", "other"]))
def test_a_renamed_tensor_is_caught(config, data, pattern):
    with synthesised(config) as draft:
        name = data.draw(required_names(draft))
        draft.put(pattern.format(name), draft.tensors[name]).drop(name)
        assert {name, pattern.format(name)} & failing_tensors(draft.validate(depth="structure"))


@given(
    valid_configs(), st.data(), st.sampled_from([lambda t: t[1:], lambda t: t[None], lambda t: torch.cat([t, t], -1)])
)
def test_a_reshaped_tensor_is_caught(config, data, reshape):
    with synthesised(config) as draft:
        name = data.draw(st.sampled_from(sorted(draft.tensors)))
        report = draft.change(name, reshape).validate()
        assert failing_tensors(report) == {name}
        assert len(report.failures) == 1


@given(valid_configs(), st.data(), st.sampled_from([torch.nan, torch.inf, -torch.inf]))
def test_one_non_finite_value_is_caught(config, data, value):
    with synthesised(config) as draft:
        name = data.draw(st.sampled_from(sorted(set(draft.tensors) - {"d2t", "t2d"})))
        index = tuple(data.draw(st.integers(0, length - 1)) for length in draft.tensors[name].shape)
        (finding,) = draft.poke(name, index, value).validate().failures
        assert (finding.rule, finding.tensors) == ("non-finite", [name])
        assert f"index {list(index)}" in finding.message


@given(st.integers(0, 63), st.integers(-(2**62), -1) | st.integers(256, 2**62), st.booleans())
def test_one_map_entry_out_of_range_is_caught(index, token, with_mask):
    with tempfile.TemporaryDirectory() as scratch:
        draft = Draft(scratch).poke("d2t", index, token - index)
        assert found((draft if with_mask else draft.drop("t2d")).validate(), "error") == ["map-range"]


@given(
    st.dictionaries(st.sampled_from(sorted(ConfigV2.model_fields)), JSON, max_size=4),
    st.sets(st.sampled_from(sorted(CONFIG)), max_size=2),
    st.booleans(),
)
def test_any_config_gets_a_report(target, changes, dropped, nested):
    with tempfile.TemporaryDirectory() as scratch:
        draft = Draft(scratch).speculators() if nested else Draft(scratch)
        (draft.config.get("transformer_layer_config") or draft.config).update(changes)
        report = draft.unset(*dropped).validate(depth="forward")
        assert report.ok == (report.forward is not None and not report.failures)
        for depth in ("config", "structure"):
            assert set(validate(draft.folder, depth=depth, target=target, engines=ENGINES, tp=2).engines) == set(
                ENGINES
            )
        for command in (["inspect", scratch], ["fix", scratch, f"{scratch}-fixed", "--dry-run"]):
            assert main([*command, "--target", str(target)]) in (0, 1, 3)
