"""Pure functions from results to text. Every format escapes the text that came from a user's files."""
