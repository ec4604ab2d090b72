"""The results of the commands. These models are also the source of their JSON Schemas."""
