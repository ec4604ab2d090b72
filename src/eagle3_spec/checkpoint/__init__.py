"""Lazy views of a draft and of its target. Each file is read at most once."""
