"""Facts about the engines and transformers, stored as JSON. `make engines` derives them from each release's code."""
