"""Derive the facts in src/eagle3_spec/facts/ from the source code of each engine release.

Run `python -m derive.run` and `python -m derive.flags` from the repository root, or both with `make engines`.

To "capture" means to collect the aux hidden states that a draft reads from its target. The "hook" of a target class is
the method through which the engine tells that class which layers to capture.
"""
