"""The rules that all algorithms share, one module for each family. The large family `values` has four modules."""
