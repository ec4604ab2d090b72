"""One function for each command. Each returns a result from `report`, and prints nothing."""
