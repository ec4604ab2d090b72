"""Test the forward check when it reads large matrices a band of rows at a time."""

import pytest
import torch

from eagle3_spec.runtime import forward, streaming
from testkit.drafts import validate
from tests.rules.test_valid_drafts import UNUSUAL_DRAFTS


@pytest.mark.parametrize("name", UNUSUAL_DRAFTS)
def test_weights_that_are_read_in_bands_give_the_same_outputs(draft, monkeypatch, name):
    monkeypatch.setattr(streaming, "BAND_BYTES", 3000)
    outputs = []
    find_problem = forward._find_problem
    monkeypatch.setattr(forward, "_find_problem", lambda *step: outputs.append(step) or find_problem(*step))
    banded = UNUSUAL_DRAFTS[name](draft).validate(depth="forward")
    monkeypatch.setattr(streaming, "BAND_BYTES", 2**20)
    assert validate(draft.folder, depth="forward") == banded
    # Only the prefill is compared, because rounding may change the token that the next step gets.
    torch.testing.assert_close(outputs[0], outputs[4], atol=0.05, rtol=0.02)


def test_every_large_plain_matrix_is_read_in_bands(draft, monkeypatch):
    monkeypatch.setattr(streaming, "BAND_BYTES", 3000)
    built = []
    build = forward.build_draft
    monkeypatch.setattr(forward, "build_draft", lambda *arguments: built.append(build(*arguments)) or built[0])
    assert draft.validate(depth="forward").forward.weights == 55_552
    assert {parameter.dim() for parameter in built[0].parameters() if not parameter.is_meta} == {1}
