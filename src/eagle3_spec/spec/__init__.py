"""The contract itself: config models, the normalised spec and the tensor table. No I/O."""
