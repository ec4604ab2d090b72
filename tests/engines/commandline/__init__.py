"""Commands that the tests in this folder share. The `check` fixture replaces DRAFT and TARGET with real paths."""

SGLANG = "sglang serve --model-path TARGET --speculative-algorithm EAGLE3 --speculative-draft-model-path DRAFT"
SETTINGS = """'{"method": "eagle3", "model": "DRAFT", "num_speculative_tokens": 3}'"""
VLLM = f"vllm serve TARGET --speculative-config {SETTINGS}"
LONGER = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"
