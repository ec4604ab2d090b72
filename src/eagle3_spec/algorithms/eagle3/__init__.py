"""Everything that is particular to EAGLE-3. `algorithm.py` is the entry point."""
