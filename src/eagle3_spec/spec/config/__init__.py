"""The config contract: its models, its dialects, and how a config is parsed."""
