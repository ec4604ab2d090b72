"""The places that files come from: a local folder, memory or the Hugging Face Hub."""
