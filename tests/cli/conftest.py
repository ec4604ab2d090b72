import pytest
import torch

from testkit.drafts import Q


@pytest.fixture
def flawed(draft):
    """One error, non-finite, and one warning, tied-head."""
    return draft.set(tie_word_embeddings=True).poke(Q, (0, 0), torch.nan)
