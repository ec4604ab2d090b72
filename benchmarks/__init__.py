"""The benchmarks behind `make bench`. Run them from the repository's root with `python -m benchmarks.run`."""
