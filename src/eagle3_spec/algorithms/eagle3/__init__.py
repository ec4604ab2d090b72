"""Everything that is specific to EAGLE-3. Start reading at `algorithm.py`."""
