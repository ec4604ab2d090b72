"""Development scripts. Run them from the repository's root, as in `python -m scripts.generate`."""
