"""Write SGLang's command line."""

from eagle3_spec.engines.flags import DRAFT_TOKENS, Flags, Serving
from eagle3_spec.wording import flag, shell_join

ALGORITHM = "--speculative-algorithm"
DRAFT = "--speculative-draft-model-path"
DRAFT_REVISION = "--speculative-draft-model-revision"
DRAFT_BACKEND = "--speculative-draft-attention-backend"
DRAFT_CACHE_TYPE = "--speculative-draft-kv-cache-dtype"
DRAFT_QUANTISATION = "--speculative-draft-model-quantization"
STEPS, TOPK, TOKENS = "--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"
WINDOW = "--speculative-draft-window-size"
LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"


def write(serving: Serving, flags: Flags, has_serve_command: bool) -> str:
    steps = flags.draft_tokens or DRAFT_TOKENS
    words = [
        *(["sglang", "serve"] if has_serve_command else ["python", "-m", "sglang.launch_server"]),
        *flag("--model-path", serving.target),
        *flag("--revision", serving.target_revision),
        *flag("--tp-size", flags.tp),
        *(ALGORITHM, "EAGLE3", *flag(DRAFT, serving.draft), STEPS, str(steps), TOPK, "1", TOKENS, str(steps + 1)),
        *flag(DRAFT_REVISION, serving.draft_revision),
        *flag(DRAFT_QUANTISATION, flags.draft_quantisation),
        *flag(WINDOW, flags.window),
        *flag(DRAFT_BACKEND, flags.draft_backend),
        *flag("--attention-backend", flags.backend),
        *flag("--context-length", flags.context),
        *flag("--dtype", flags.dtype),
        *(["--trust-remote-code"] if flags.remote_code else []),
    ]
    return shell_join(words)
