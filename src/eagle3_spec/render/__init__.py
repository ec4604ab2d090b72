"""Pure functions from results to text. Whatever came from a file stays text in every format."""
