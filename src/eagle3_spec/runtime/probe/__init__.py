"""Run a draft on its target's real states."""
