"""Write vLLM's command line."""

import json

from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.wording import flag, shell_join

CONFIG, TP = "--speculative-config", "--tensor-parallel-size"
LONGER_CONTEXT, RUNNER = "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "VLLM_USE_V2_MODEL_RUNNER"


def write(serving: Serving, flags: Flags) -> str:
    # Without the method, vLLM guesses it from the path.
    settings = {"method": "eagle3", "model": serving.draft, "num_speculative_tokens": flags.draft_tokens}
    settings |= {"revision": serving.draft_revision} if serving.draft_revision else {}
    words = ["vllm", "serve", str(serving.target), *flag("--revision", serving.target_revision), *flag(TP, flags.tp)]
    words += flag("--max-model-len", flags.context)
    words += ["--trust-remote-code"] if flags.remote_code else []
    return shell_join([*words, CONFIG, json.dumps(settings, ensure_ascii=False)])
