"""How vLLM loads a draft, and how to launch it. This module has the names of its flags and environment variables."""

CONFIG = "--speculative-config"
TP = "--tensor-parallel-size"
LONGER_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"
