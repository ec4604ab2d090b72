"""How vLLM loads a draft, and how it is launched. This module holds the names of its flags and variables."""

CONFIG, TP = "--speculative-config", "--tensor-parallel-size"
LONGER_CONTEXT, RUNNER = "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "VLLM_USE_V2_MODEL_RUNNER"
