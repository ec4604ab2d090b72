"""Facts on the engines and on transformers, as data. `make engines` derives them from each release's own package."""
