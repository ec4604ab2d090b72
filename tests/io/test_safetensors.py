"""Compare the safetensors header reader with the safetensors library."""

import json

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle3_spec.io.containers.safetensors import read_safetensors
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.sources.virtual import MemorySource
from eagle3_spec.spec.paths import ABSENT, replaced, walk
from eagle3_spec.spec.tensors.stored import BITS
from tests.strategies import JSON

ENTRY = '{"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}'


def pack(header, payload=b"x"):
    raw = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(raw).to_bytes(8, "little") + raw + payload


def read_with_our_reader(raw):
    try:
        contents = read_safetensors(MemorySource({"f": raw}), "f")
    except FileFault:
        return None
    if any("duplicate" not in fault.message for fault in contents.faults):
        return None
    return {t.name: (t.dtype, list(t.shape), raw[t.offset : t.offset + t.nbytes]) for t in contents.tensors}


def read_with_library(raw):
    try:
        return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in safetensors.deserialize(raw)}
    except safetensors.SafetensorError:
        return None


@st.composite
def files(draw):
    header = {"__metadata__": {"a": "b"}} if draw(st.booleans()) else {}
    position = 0
    for name in draw(st.lists(st.text(max_size=3), max_size=4, unique=True)):
        dtype = draw(st.sampled_from(sorted(BITS)))
        shape = draw(st.lists(st.sampled_from([0, 1, 2, 4]), max_size=3))
        nbytes = BITS[dtype]
        for length in shape:
            nbytes *= length
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, position + nbytes // 8]}
        position += nbytes // 8
    return header, bytes(index % 251 for index in range(position))


@settings(max_examples=400)
@given(files(), st.data())
def test_same_verdict_on_changed_headers(file, data):
    header, payload = file
    assert read_with_our_reader(pack(header, payload)) == read_with_library(pack(header, payload))
    path = data.draw(st.sampled_from([path for path, _ in walk(header)]))
    raw = pack(replaced(header, path, data.draw(JSON | st.just(ABSENT) if path else JSON)), payload)
    assert read_with_our_reader(raw) == read_with_library(raw)


@settings(max_examples=400)
@given(files(), st.data())
def test_same_verdict_on_changed_bytes(file, data):
    raw = bytearray(pack(*file))
    start = data.draw(st.integers(0, len(raw)))
    raw[start : start + data.draw(st.sampled_from([0, 1, 1, 9999]))] = data.draw(st.binary(max_size=1))
    assert read_with_our_reader(bytes(raw)) == read_with_library(bytes(raw))


@pytest.mark.parametrize(
    "header",
    [
        f' \n{{"a": {ENTRY}}}\t ',
        f'{{"a": {ENTRY}}}\0',
        f'\ufeff{{"a": {ENTRY}}}',
        f'{{"a": {ENTRY}, "a": {ENTRY}}}',
        f'{{"a": 1, "a": {ENTRY}}}',
        f'{{"\\ud800": {ENTRY}}}',
        f'{{"__metadata__": null, "a": {ENTRY}}}',
        f'{{"__metadata__": {{}}, "__metadata__": {{}}, "a": {ENTRY}}}',
        '{"a": ["U8", [1], [0, 1]]}',
        '{"a": {"dtype": {"U8": null}, "shape": [1], "data_offsets": [0, 1]}}',
        '{"a": {"dtype": "U8", "shape": [1], "data_offsets": [-0, 1]}}',
        '{"a": {"dtype": "U8", "shape": [1.0], "data_offsets": [0, 1]}}',
        '{"a": {"dtype": "U8", "shape": [true], "data_offsets": [0, 1]}}',
        f'{{"a": {ENTRY}, "b": {{"dtype": "U8", "shape": [{2**40}, {2**40}, 0], "data_offsets": [1, 1]}}}}',
        *(
            f'{{"a": {ENTRY[:-1]}, {more}}}}}'
            for more in ('"x": [1]', '"x": NaN', '"x": 1e999', '"shape": [1]', '"x": "\\udc00"')
        ),
        *(f'{{"a": {ENTRY[:-1]}, "x": {"[" * depth}{"]" * depth}}}}}' for depth in (125, 126)),
        f'{{"a": {ENTRY[:-1]}, "x": {"9" * 400}}}}}',
    ],
    ids=lambda header: header[-60:].encode("unicode_escape").decode(),
)
def test_same_verdict_on_corner_cases(header):
    assert read_with_our_reader(pack(header)) == read_with_library(pack(header))


def test_a_duplicate_name_is_reported_though_the_library_accepts_it():
    contents = read_safetensors(MemorySource({"f": pack(f'{{"a": {ENTRY}, "a": {ENTRY}}}')}), "f")
    assert [fault.tensors for fault in contents.faults] == [["a"]]
