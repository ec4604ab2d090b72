"""The rules, and `runner.check`, the one pipeline through which every command reads a draft."""
