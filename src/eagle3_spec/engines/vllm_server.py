"""vLLM's server flags and its command line. From config/speculative.py and engine/arg_utils.py."""

import json
from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.commandline import Command, Line, Options, is_expanded
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.configs import is_added_by_vllm, is_built_in
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.wording import clip, flag, shell_join

_CONFIG, _TP = "--speculative-config", "--tensor-parallel-size"
_METHOD, _DRAFT, _TOKENS = (f"{_CONFIG}.{key}" for key in ("method", "model", "num_speculative_tokens"))
_OPTIONS = {
    **{_CONFIG: ("-sc",), _METHOD: ("--spec-method",), _DRAFT: ("--spec-model",), _TOKENS: ("--spec-tokens",)},
    **{_TP: ("-tp",), "--pipeline-parallel-size": ("-pp",)},
    **dict.fromkeys(
        ("--model", "--revision", "--max-model-len", "--trust-remote-code", "--model-impl", "--config"), ()
    ),
}


class VLLMServer(Engine):
    name, title = "vllm", "vLLM"

    def other_issues(self, draft: Checkpoint, built: DraftSpec, flags: Flags) -> Iterator[Issue]:
        kind = draft.target.model_type if draft.target and not draft.target.remote_code else ""
        if kind and not (is_built_in(kind) or is_added_by_vllm(kind)):
            reason = (
                f"has no config class for the target's model_type, {clip(kind)}, and the target names none of its own"
            )
            yield Issue("fails", reason, "target")
        if flags.draft_tokens and (usable := _usable_tokens(draft, flags.draft_tokens)) != flags.draft_tokens:
            reason = f"refuses {flags.draft_tokens} draft tokens, which is no multiple of the config's n_predict"
            yield Issue("fails", reason, place=("n_predict",), mend=f"Set num_speculative_tokens to {usable}.")
        if not (flags.draft_tokens or flags.faults or draft.parsed.states("n_predict") or draft.spec.dialect.nested):
            yield Issue("fails", "needs the number of draft tokens", mend=f'Set "num_speculative_tokens" in {_CONFIG}.')

    def context_cap(self, draft: Checkpoint) -> int | None:
        limit = draft.spec.rope.reach if self.has("rope-limit") else None
        return limit if limit and draft.target and limit < draft.target.context else None

    def needed_flags(self, draft: Checkpoint, asked: Flags) -> Flags:
        flags = super().needed_flags(draft, asked)
        return replace(flags, draft_tokens=_usable_tokens(draft, flags.draft_tokens or 1))

    def command(self, serving: Serving, flags: Flags) -> str:
        # Without the method, vLLM guesses it from the path.
        settings = {"method": "eagle3", "model": serving.draft, "num_speculative_tokens": flags.draft_tokens}
        settings |= {"revision": serving.draft_revision} if serving.draft_revision else {}
        words = [
            "vllm",
            "serve",
            str(serving.target),
            *flag("--revision", serving.target_revision),
            *flag(_TP, flags.tp),
        ]
        words += ["--trust-remote-code"] if flags.remote_code else []
        return shell_join([*words, _CONFIG, json.dumps(settings, ensure_ascii=False)])

    @classmethod
    def read_command(cls, line: Line) -> Command | None:
        starts = (line.after("vllm", "serve"), line.after("vllm.entrypoints.openai.api_server"))
        if (words := next((words for words in starts if words is not None), None)) is None:
            return None
        options = Options.read(words, _OPTIONS)
        given = options.values
        target = given.get("--model") or next(iter(options.positional), None)
        if "--config" in given:
            options.cannot_tell("the file that --config names is not read", "Write its settings as flags.")
        elif any(name.startswith(_CONFIG) for name in given) and _spread_settings(options):
            _check_settings(options)
        serving = Serving(given.get(_DRAFT), given.get(f"{_CONFIG}.revision"), target, given.get("--revision"))
        return Command("vllm", serving, _flags(options))


def _usable_tokens(draft: Checkpoint, wanted: int) -> int:
    """Above the config's n_predict, the number must be a multiple of it."""
    step = draft.parsed.data.get("n_predict")
    return wanted - wanted % step if type(step) is int and 0 < step < wanted else wanted


def _flags(options: Options) -> Flags:
    is_fitted = options.values.get("--max-model-len") in ("auto", "-1")
    tp = options.number(_TP)
    if options.number(f"{_CONFIG}.draft_tensor_parallel_size") not in (None, 1, tp or 1):
        reason = "refuses a draft_tensor_parallel_size other than 1 or the target's"
        options.refuse(reason, "Drop that key. The draft is split as the target is in any case.")
    return Flags(
        tp=tp,
        stages=options.number("--pipeline-parallel-size") or 1,
        draft_tokens=options.number(_TOKENS),
        context=None if is_fitted else options.number("--max-model-len"),
        remote_code="--trust-remote-code" in options.values,
        own_target_class=options.values.get("--model-impl", "auto") in ("auto", "vllm"),
        faults=tuple(options.faults),  # last, since reading a value may add one
    )


def _spread_settings(options: Options) -> bool:
    """Turn the JSON object into the dotted options that vLLM also takes. False if it cannot be read."""
    text = options.values.get(_CONFIG, "{}")
    try:
        settings = {f"{_CONFIG}.{key}": str(value) for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        if is_expanded(text):
            options.text(_CONFIG)
        else:
            mend = "Write it as JSON, with double quotes inside and single quotes around it."
            options.refuse(f"needs a JSON object for {_CONFIG}, not {clip(text, 60)}", mend)
        return False
    options.values.update(settings | options.values)
    return True


def _check_settings(options: Options) -> None:
    given, mend = options.values, f'Set "method": "eagle3" in {_CONFIG}.'
    path = given.get(_DRAFT, "").lower()
    if not path:
        options.refuse("is given no draft", f'Set "model" in {_CONFIG} to the draft.')
    if _METHOD not in given and is_expanded(path):
        options.cannot_tell("it guesses the method from the draft's path, which is not expanded", mend)
    elif _METHOD not in given and ("eagle-" in path or "eagle3" not in path):
        guess = "eagle" if "eagle-" in path else "draft_model"
        options.refuse(f"guesses the method {guess} from the draft's path", mend)
    elif (method := options.text(_METHOD)) not in (None, "eagle3"):
        options.refuse(f"does not run an EAGLE-3 draft under the method {clip(str(method))}", mend)
