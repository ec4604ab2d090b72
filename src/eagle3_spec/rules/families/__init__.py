"""The rules that all algorithms share. Each module holds one family, or a part of the family `values`."""
