"""`validate_checkpoint` with a config and weights that exist only in memory."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

import eagle3_spec
from eagle3_spec import UsageError
from eagle3_spec.runtime.inmemory import TensorSource
from testkit.drafts import CONFIG, Q, found, only, validate

DEPTHS = ["config", "structure", "values", "forward"]


def as_module(tensors):
    """Return a torch module whose state dict is `tensors`."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        if tensor.is_floating_point():
            parent.register_parameter(last, torch.nn.Parameter(tensor))
        else:
            parent.register_buffer(last, tensor)
    return root


def outcome(report):
    """Return the report without the parts that only files have: paths and line numbers."""
    findings = [finding.model_copy(update={"line": None}) for finding in report.findings]
    return report.model_copy(update={"source": "", "folder": None, "findings": findings})


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(
    "change",
    [
        lambda draft: draft,
        lambda draft: draft.poke(Q, (3, 5), float("nan")),
        lambda draft: draft.drop("fc.weight"),
        lambda draft: draft.set(head_dim=32),
        lambda draft: draft.fp8_layer(),
        lambda draft: draft.speculators(),
    ],
)
def test_the_report_matches_the_report_for_the_saved_draft(draft, target, depth, change, monkeypatch):
    # Only the hints for files recommend `fix`. Without that advice, every hint must be the same.
    monkeypatch.setattr("eagle3_spec.commands.fix.advice.with_fix_advice", lambda result: result.report)
    saved = change(draft).validate(depth=depth, target=target)
    assert outcome(validate(draft.config, weights=draft.tensors, depth=depth, target=target)) == outcome(saved)


def test_nothing_is_written_or_changed(draft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    module = as_module(draft.tensors).train()
    config = copy.deepcopy(draft.config)
    tensors = copy.deepcopy(draft.tensors)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    assert validate(draft.config, weights=module, depth="forward").forward.steps == 3
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert all(torch.equal(tensor, tensors[name]) for name, tensor in module.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
    assert (module.training, draft.config, list(tmp_path.iterdir())) == (True, config, [])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"_forward_module.model.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"_fsdp_wrapped_module.draft_model.{name}",
        lambda name: name.replace("midlayer.", "midlayer._checkpoint_wrapped_module."),
    ],
)
def test_the_prefixes_of_wrappers_are_ignored(draft, rename):
    assert found(validate(draft.config, weights=draft.rename(rename).tensors)) == []


def test_a_wrapped_module_is_checked_as_it_would_be_saved(draft):
    module = as_module(draft.put("verifier_norm.weight", 64).tensors)
    module._keys_to_ignore_on_save = ["verifier_norm.weight"]
    assert found(validate(draft.config, weights=torch.nn.DataParallel(module))) == []


def test_the_config_may_be_an_object_or_a_file(draft):
    values = draft.config | {"_name_or_path": "/data/run", "torch_dtype": torch.bfloat16, "head_dim": np.int64(16)}
    assert found(validate(SimpleNamespace(to_dict=lambda: values), weights=draft.tensors)) == []
    config = draft.save() / "config.json"
    assert only(validate(config, weights=draft.poke(Q, (0, 0), float("inf")).tensors)).tensors == [Q]


def test_a_mapping_without_weights_is_checked_as_a_config(draft):
    report = validate(draft.set(hidden_size="wide").config)
    assert (report.depth, report.findings[0].pointer, report.findings[0].line) == ("config", "/hidden_size", None)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda tensors: as_module(tensors).to("meta"), "meta device"),
        (lambda tensors: tensors | {Q: torch.empty(0)}, "sharded"),
        (lambda tensors: {"_fsdp_wrapped_module._flat_param": torch.ones(8)}, "sharded"),
        (lambda tensors: type("FullyShardedDataParallel", (torch.nn.Module,), {})(), "sharded"),
        (lambda tensors: {"model": tensors, "step": 3}, "under 'model'"),
        (lambda tensors: torch.nn.LazyLinear(3), "not been initialised"),
        (lambda tensors: tensors | {f"module.{Q}": tensors[Q]}, "twice"),
        (lambda tensors: tensors | {Q: tensors[Q].to_sparse()}, "cannot store"),
        (lambda tensors: {}, "no tensors"),
        (lambda tensors: "model.safetensors", "not a str"),
    ],
)
def test_weights_that_cannot_be_checked_are_rejected_with_the_reason(draft, weights, message):
    with pytest.raises(UsageError, match=message):
        validate(draft.config, weights=weights(draft.tensors))


def test_a_dtensor_is_rejected_as_sharded(draft, tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(str(tmp_path / "s")), rank=0, world_size=1
    )
    try:
        sharded = distribute_tensor(draft.tensors[Q], init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(UsageError, match="sharded"):
            validate(draft.config, weights=draft.tensors | {Q: sharded})
    finally:
        torch.distributed.destroy_process_group()


@given(st.data())
def test_the_in_memory_file_is_valid_safetensors_wherever_reads_are_split(data):
    base = torch.arange(60.0).view(3, 4, 5)
    tensors = {"transposed": base.transpose(0, 2), "column": base[:, 0, 0].bfloat16(), "one": base[1:2, 1, 1]}
    tensors |= {
        "scalar": base[2, 2, 2].long(),
        "empty": base[:0],
        "mask": base[0].T > 7,
        "wide": base[0, 0].expand(2, 5),
    }
    source = TensorSource(b"{}", tensors)
    size = source.size("model.safetensors")
    split_at = data.draw(st.integers(0, size))
    read = load(
        source.read("model.safetensors", 0, split_at)
        + bytes(source.buffer("model.safetensors", split_at, size - split_at))
    )
    assert all(torch.equal(read[name], tensor) for name, tensor in tensors.items())


def test_a_tensor_whose_memory_was_freed_is_rejected(draft):
    draft.tensors["fc.weight"].untyped_storage().resize_(0)
    with pytest.raises(UsageError, match=r"memory of fc\.weight has been freed"):
        validate(draft.config, weights=draft.tensors)


def test_a_state_dict_in_the_wrong_place_gets_a_short_message(draft):
    with pytest.raises(UsageError, match="Pass the state dict as weights="):
        validate(draft.tensors)
    for call in (eagle3_spec.inspect_checkpoint, lambda state: validate(CONFIG, target=state)):
        with pytest.raises(UsageError) as raised:
            call(draft.tensors)
        assert len(str(raised.value)) < 300
