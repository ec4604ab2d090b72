"""The implementation of each command. These functions return their results, and never print anything."""
