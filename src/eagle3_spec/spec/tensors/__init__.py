"""The table of the tensors that a draft needs, and the code that compares a checkpoint with that table."""
