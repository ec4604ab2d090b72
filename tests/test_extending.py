"""Each extension point takes a new member without a change anywhere else."""

import json

import pytest
import torch

from eagle3_spec import InvalidCheckpointError, fix_checkpoint, inspect_checkpoint, launch_command
from eagle3_spec.algorithms.eagle3.formats import FORMATS, Eagle3Format
from eagle3_spec.engines import ENGINES
from eagle3_spec.io.containers import CONTAINERS, Container
from eagle3_spec.io.containers.safetensors import read_safetensors
from eagle3_spec.io.locate import Location
from eagle3_spec.io.sources.virtual import MemorySource
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import check
from eagle3_spec.runtime.forward import run_forward
from testkit.drafts import Draft, Q, found, only
from tests.engines.toy_engine import Toy


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", Toy)


@pytest.mark.parametrize(
    ("change", "new", "old"),
    [
        (lambda d: d, "ok", "ok"),
        (lambda d: d.set(norm_output=True), "degrades", "degrades"),
        (lambda d: d.ids([0, 3, 7]), "degrades", "degrades"),
        (lambda d: d.set(fc_norm=True).fc_norms(), "ok", "fails"),
        (lambda d: d.poke(Q, (0, 0), torch.nan), "degrades", "degrades"),
        (lambda d: d.remove("model.safetensors"), "fails", "fails"),
    ],
)
def test_a_toy_engine_gets_its_verdict(toy, draft, target, change, new, old):
    verdicts = change(draft).validate(target=target, engines=["toy", "toy@1.0"]).engines
    assert (verdicts["toy"].verdict, verdicts["toy@1.0"].verdict) == (new, old)


def test_a_toy_engine_gets_its_own_command(toy, draft, target, cli):
    status, out, _ = cli("launch", draft.save(), "--target", target, "--engine=toy", "--tp=2")
    assert status == 0
    assert out == f"toy {target} --draft {draft.folder} --gpus 2\n"
    assert inspect_checkpoint(draft.folder, target).launch["toy"].command == f"toy {target} --draft {draft.folder}"


def test_a_toy_engine_owns_its_splits(toy, draft, target):
    draft.set(intermediate_size=6).put("midlayer.mlp.down_proj.weight", 64, 6)
    draft.put("midlayer.mlp.gate_proj.weight", 6, 64).put("midlayer.mlp.up_proj.weight", 6, 64)
    report = draft.validate(target=target, engines=["toy"], tp=4)
    assert report.ok
    assert [verdict.verdict for verdict in report.engines.values()] == ["fails", "fails", "ok"]


def test_a_toy_engine_chooses_its_config_edits(toy, draft, target, tmp_path):
    hint = only(draft.ids([0, 3, 7]).validate(target=target, engines=["toy"])).hint
    assert "`eagle3-spec fix DRAFT COPY --target TARGET --engine toy`" in hint
    fix_checkpoint(draft.folder, tmp_path / "out", target, ["toy"])
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == draft.config | {"toy_taps": [1, 4, 8]}
    assert launch_command(tmp_path / "out", target, "toy").command


@pytest.mark.parametrize(("key", "value"), [("rms_norm_eps", 0.1), ("rope_theta", 500.0), ("logit_scale", 2.0)])
def test_fix_refuses_a_spelling_that_changes_the_meaning(toy, draft, target, tmp_path, monkeypatch, key, value):
    monkeypatch.setattr(Toy, "required_config_edits", lambda *_: [((key,), value, "a mistake")])
    with pytest.raises(InvalidCheckpointError, match=f"would differ from the original in {key}"):
        fix_checkpoint(draft.save(), tmp_path / "out", target, ["toy"])
    assert not (tmp_path / "out").exists()


def in_memory(draft, depth):
    files = {path.name: path.read_bytes() for path in draft.save().iterdir()}
    for path in draft.folder.iterdir():
        path.unlink()
    options = Options(depth, run_forward=lambda source, layout: run_forward(source, layout, torch.device("cpu")))
    return check(Location("memory", MemorySource(files)), options).report


def transposed_in_a_bin(draft):
    return draft.change(Q, lambda tensor: tensor.T.contiguous().T).as_bin()


@pytest.mark.parametrize("store", [lambda d: d, Draft.sharded, transposed_in_a_bin])
def test_a_source_in_memory_is_validated_at_depth_values(draft, store):
    report = in_memory(store(draft), "values")
    assert report.ok
    assert {"non-finite", "file-checksum"} <= set(report.passed)
    finding = only(in_memory(draft.poke(Q, (3, 5), torch.nan), "values"))
    assert finding.rule == "non-finite"
    assert "index [3, 5]" in finding.message


def test_a_source_in_memory_runs(draft):
    report = in_memory(draft, "forward")
    assert report.ok
    assert report.forward.weights == 55_552


def test_a_container_is_one_row(draft, tmp_path, request):
    CONTAINERS.append(Container(".toy", read_safetensors, "model.toy"))
    request.addfinalizer(CONTAINERS.pop)
    draft.then(lambda folder: (folder / "model.safetensors").rename(folder / "model.toy"))
    assert draft.validate(depth="forward").ok
    fix_checkpoint(draft.folder / "model.toy", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]
    assert found(draft.poke(Q, (0, 0), torch.nan).validate()) == ["non-finite"]


def test_a_dialect_is_one_row(draft, target, tmp_path, request):
    FORMATS.insert(
        0, Eagle3Format("toy", "Toy", lambda config: "toy_ids" in config, ids_path=("toy_ids",), id_offset=2)
    )
    request.addfinalizer(lambda: FORMATS.pop(0))
    report = draft.ids().set(toy_ids=[0, 3, 7]).validate(target=target)
    assert report.dialect == "toy"
    assert [verdict.verdict for verdict in report.engines.values()] == ["degrades", "degrades"]
    fixed = fix_checkpoint(draft.folder, tmp_path / "out", target).report
    assert [verdict.taps for verdict in fixed.engines.values()] == [[2, 5, 9]] * 2
    for malformed in ("0,3,7", [0.0, 3.0, 7.0], [-1, 3, 7]):
        report = draft.set(toy_ids=malformed).validate(target=target)
        assert found(report, "error") == ["aux-ids"]
        assert "ok" not in [verdict.verdict for verdict in report.engines.values()]
