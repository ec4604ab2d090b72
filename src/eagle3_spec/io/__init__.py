"""Readers for untrusted files: sources, weight containers and JSON. No code in a file is ever executed."""
