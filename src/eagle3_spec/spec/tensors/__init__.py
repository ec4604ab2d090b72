"""The tensor table, and how a checkpoint's tensors are matched with it."""
