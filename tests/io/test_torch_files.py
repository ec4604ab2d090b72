"""Reading .bin files. What torch.load(weights_only=True) accepts must be safe, and what it rejects must be an error."""

import collections
import io
import pickle
import zipfile

import pytest
import torch
import torch.utils.serialization

from eagle3_spec import InvalidCheckpointError
from eagle3_spec.io.containers import pickles
from eagle3_spec.io.containers.torchzip import read_torch_file
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.sources.virtual import MemorySource
from eagle3_spec.report.validation import DEPTHS
from eagle3_spec.runtime import load_draft
from testkit.drafts import Q, Trap, found, only

BIN = "pytorch_model.bin"
WEIGHTS = "model.safetensors"


def with_attribute(tensor):
    tensor.note = {"kept": {1, 2}, "as": b"bytes"}
    return tensor


@pytest.mark.parametrize(
    "wrap", [torch.nn.Buffer, with_attribute, lambda t: with_attribute(torch.nn.Parameter(t, False))]
)
def test_tensors_with_attributes_are_read(draft, wrap):
    draft.tensors = {name: wrap(tensor) for name, tensor in draft.as_bin().tensors.items()}
    assert torch.load(draft.save() / BIN, weights_only=True).keys() == draft.tensors.keys()
    assert found(draft.validate(depth="forward")) == []


def test_nothing_that_torch_allows_is_called_unsafe():
    for name in torch._weights_only_unpickler._get_allowed_globals():
        module, _, member = name.rpartition(".")
        assert pickles.read_pickle(io.BytesIO(pickle.GLOBAL + f"{module}\n{member}\n".encode() + pickle.STOP))


def test_a_sparse_tensor_cannot_be_checked_and_one_without_values_is_an_error(draft):
    report = draft.as_bin().change(Q, torch.Tensor.to_sparse).validate()
    assert (found(report), "such as a sparse tensor" in report.incomplete) == ([], True)
    assert "meta device" in only(draft.put(Q, torch.empty(64, 128, device="meta")).validate()).message


def repacked(raw):
    with zipfile.ZipFile(io.BytesIO(raw)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        new.comment = b"repacked"
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return buffer.getvalue()


@pytest.mark.parametrize("change", [repacked, lambda raw: raw + bytes(100)])
def test_a_zip_that_torch_did_not_write_but_loads_passes(draft, change):
    assert torch.load(draft.as_bin().rewrite(BIN, change).save() / BIN, weights_only=True)
    assert found(draft.validate()) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_checksums", [True, False])
def test_each_flipped_bit_that_torch_rejects_is_an_error(with_checksums):
    with torch.utils.serialization.config.patch({"save.compute_crc32": with_checksums}):
        torch.save({"weight": torch.ones(2, 2).bfloat16(), "d2t": torch.arange(2)}, buffer := io.BytesIO())
    raw = buffer.getvalue()
    loaded = 0
    for bit in range(8 * len(raw)):
        if raw[bit // 8 : bit // 8 + 2] == b"ZZ":  # padding
            continue
        damaged = bytearray(raw)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            read_torch_file(MemorySource({BIN: bytes(damaged)}), BIN)
        except FileFault:
            continue
        loaded += len(torch.load(io.BytesIO(damaged), weights_only=True, map_location="cpu")) == 2
    assert 0 < loaded < 6 * len(raw)


def test_a_bin_that_wraps_its_tensors_still_needs_exporting(draft):
    draft.as_bin().tensors = {"model": draft.tensors, "epoch": 3}
    assert "model and epoch" in only(draft.validate()).message


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_state_dict_of_parameters_is_read(draft, protocol):
    draft.fp8().change("fc.weight", torch.nn.Parameter).poke("norm.weight", 7, torch.inf)
    draft.tensors = collections.OrderedDict(draft.tensors)
    draft.tensors._metadata = {"": {"version": 1}}
    assert "index [7]" in draft.as_bin(pickle_protocol=protocol).validate().failures[0].message


def test_storage_outside_a_view_is_not_scanned(draft):
    storage = torch.full((64, 256), torch.nan).bfloat16()
    storage[:, ::2] = draft.tensors[Q]
    assert draft.put(Q, storage[:, ::2]).as_bin().validate().findings == []


def test_a_tensor_larger_than_its_storage_is_rejected(draft):
    draft.put(Q, torch.ones(1).expand(2**30, 2**30))
    assert "larger than its storage" in only(draft.as_bin().validate()).message


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("beside_safetensors", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda trap, path: torch.save(trap, path, _use_new_zipfile_serialization=False),
        lambda trap, path: path.write_bytes(pickle.dumps(trap, 0)),
        lambda trap, path: path.write_bytes(pickle.dumps(trap, 5)),
    ],
)
def test_a_pickle_that_would_create_a_file_is_rejected(draft, tmp_path, write, beside_safetensors, depth):
    draft.then(lambda folder: write({"x": Trap(tmp_path / "made")}, folder / BIN))
    report = (draft if beside_safetensors else draft.remove(WEIGHTS)).validate(depth=depth)
    assert found(report, "error") == ["unsafe-pickle"]
    with pytest.raises(InvalidCheckpointError):
        load_draft(draft.folder)
    assert not (tmp_path / "made").exists()


def test_the_unsafe_test_pickle_really_creates_a_file(tmp_path):
    pickle.loads(pickle.dumps(Trap(tmp_path / "made"))).close()
    assert (tmp_path / "made").exists()
