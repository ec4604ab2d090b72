"""The draft as a torch module. This package alone imports torch, which is an extra."""

from eagle3_spec.errors import CannotCheckError

try:
    import torch  # noqa: F401
except (ImportError, OSError) as error:
    raise CannotCheckError(
        f"The forward pass needs torch, which cannot be imported ({error}). "
        'Install it with `pip install "torch>=2.10"`, or stop at --depth values.'
    ) from None

from eagle3_spec.runtime.load import load_draft

__all__ = ["load_draft"]
