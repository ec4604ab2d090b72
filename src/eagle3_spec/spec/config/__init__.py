"""The models of config.json, the trainer formats, and the code that parses a config."""
