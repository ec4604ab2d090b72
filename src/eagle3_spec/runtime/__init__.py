"""Load and run a draft as a torch module. This package needs torch, which is an optional dependency."""

from eagle3_spec.errors import MissingPackageError

try:
    import torch  # noqa: F401
except (ImportError, OSError) as error:
    _HINT = 'Install it with `pip install "torch>=2.10"`, or skip the forward pass with --depth values.'
    raise MissingPackageError(f"The forward pass needs torch, which cannot be imported ({error}). {_HINT}") from None

from eagle3_spec.runtime.load import load_draft

__all__ = ["load_draft"]
