"""The validation rules, and `runner.check`, which every command calls to read and check a draft."""
