"""What a valid draft is: the config models, the `DraftSpec` that a config describes, and the tensor table."""
