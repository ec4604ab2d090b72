"""How SGLang loads a draft, and how to launch it. This module has the names of its flags and environment variables."""

ALGORITHM = "--speculative-algorithm"
DRAFT = "--speculative-draft-model-path"
DRAFT_REVISION = "--speculative-draft-model-revision"
DRAFT_BACKEND = "--speculative-draft-attention-backend"
DRAFT_CACHE_TYPE = "--speculative-draft-kv-cache-dtype"
DRAFT_QUANTISATION = "--speculative-draft-model-quantization"
STEPS = "--speculative-num-steps"
TOPK = "--speculative-eagle-topk"
TOKENS = "--speculative-num-draft-tokens"
BLOCK_SIZE_FLAGS = {"dflash": "--speculative-dflash-block-size", "dspark": "--speculative-dspark-block-size"}
WINDOW = "--speculative-draft-window-size"
LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
