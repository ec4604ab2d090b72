"""A .bin file gets torch's own verdict: what it loads with weights_only is safe, and what it refuses is an error."""

import io
import pickle
import zipfile

import pytest
import torch
import torch.utils.serialization

from eagle3_spec.io.containers import pickles
from eagle3_spec.io.containers.torchzip import read_torch_file
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.sources.memory import MemorySource
from testkit.drafts import Q, found, only

BIN = "pytorch_model.bin"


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
    assert (found(report), "such as a sparse one" in report.incomplete) == ([], True)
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
def test_each_flipped_bit_that_torch_refuses_is_an_error(with_checksums):
    with torch.utils.serialization.config.patch({"save.compute_crc32": with_checksums}):
        torch.save({"weight": torch.ones(2, 2).bfloat16(), "d2t": torch.arange(2)}, buffer := io.BytesIO())
    raw, loaded = buffer.getvalue(), 0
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
