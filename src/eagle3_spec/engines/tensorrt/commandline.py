"""Read trtllm-serve's command line and its --config file. This follows TensorRT-LLM's commands/serve.py."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.engines.commandline import ServerInvocation, is_unresolved
from eagle3_spec.engines.commandline.options import CONFIG_FILE, NO_DRAFT, NO_TARGET, Options
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.parsers import load_parser, parsed_releases
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.wording import suggestion

_SPECULATIVE = "speculative_config"
_LAYERS = "eagle3_layers_to_capture"
_DRAFT_KEYS = ("speculative_model", "speculative_model_dir")
_TP_KEY = "tensor_parallel_size"
_PP_KEY = "pipeline_parallel_size"
_CHECKED_KEYS = (_SPECULATIVE, _TP_KEY, _PP_KEY, "enable_attention_dp", "trust_remote_code")
_CHECKED_SPECULATIVE_KEYS = (*_DRAFT_KEYS, "decoding_type", "max_draft_len", _LAYERS)


def read(invocation: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    """Return the models that the command serves and its flags. The flags of only one commit are known."""
    facts = load_parser("tensorrt-llm", parsed_releases("tensorrt-llm")[-1])
    options = Options("tensorrt-llm", facts.flags, syntax="click", max_positionals=1, invocation=invocation)
    options.parse(invocation.words)
    target = next(iter(options.positionals), None)
    config_path = options.raw_allowing_typo(CONFIG_FILE)
    config = (options.read_config_file(config_path) if config_path else None) or {}
    if options.has("--set"):
        cause = "eagle3-spec does not apply the overrides in --set"
        options.report_unreadable_flags(cause, f"Write those settings into the {CONFIG_FILE} file instead.")
    if (options.text("--backend") or "pytorch") != "pytorch":
        options.add_unknown("eagle3-spec supports only TensorRT-LLM's PyTorch backend", "Remove --backend.")
    speculative = config[_SPECULATIVE] if isinstance(config.get(_SPECULATIVE), dict) else {}
    draft = next((speculative[key] for key in _DRAFT_KEYS if isinstance(speculative.get(key), str)), None)
    options.check_path("draft", draft)
    options.check_path("target", target)
    if options.is_complete:
        _check_required_settings(options, speculative, draft, target)
    flags = _flags(options, config, speculative)

    options.unchecked += _other_keys(config, _CHECKED_KEYS)
    for key in _other_keys(speculative, _CHECKED_SPECULATIVE_KEYS):
        options.unchecked.append(f"{_SPECULATIVE}.{key}")
        if closest := suggestion(key[:100], _CHECKED_SPECULATIVE_KEYS):
            options.add_unknown(f"{key} in {_SPECULATIVE} may be misspelt", f"Correct or remove the key.{closest}")
    serving = Serving(draft, None, target, options.raw("--hf_revision"))
    return serving, _unsupported_as_unknown(options.finish(flags))


def _other_keys(mapping: Mapping[Any, Any], checked: Collection[str]) -> list[str]:
    """Return the keys that are not checked. A key that is not an identifier is left out, because it may be a secret."""
    return [key for key in map(str, mapping) if key not in checked and key.isidentifier()]


def _unsupported_as_unknown(flags: Flags) -> Flags:
    """Give a rejected flag the verdict unknown, because the user's version may differ from the one known commit."""
    caveat = "in the one commit that eagle3-spec knows, but your version may differ"
    unknown = [Issue("unknown", f"{issue.reason} {caveat}", fix=issue.fix) for issue in flags.unsupported]
    is_complete = flags.is_complete and not unknown
    return replace(flags, command_issues=(*flags.command_issues, *unknown), unsupported=(), is_complete=is_complete)


def _check_required_settings(
    options: Options, speculative: Mapping[Any, Any], draft: str | None, target: str | None
) -> None:
    if not target:
        options.add_failure(NO_TARGET, "Put the model directly after `trtllm-serve`.")
    if not speculative:
        options.add_degradation(NO_DRAFT, f"Use the {CONFIG_FILE} file that `eagle3-spec launch` prints.")
        return
    if not draft:
        options.add_failure(NO_DRAFT, f"Set speculative_model in {_SPECULATIVE}.")
    if "max_draft_len" not in speculative:
        options.add_failure("needs the number of draft tokens", f"Set max_draft_len in {_SPECULATIVE}.")
    decoding_type = speculative.get("decoding_type")
    options.resolved("decoding_type", decoding_type)  # reports an unknown variable
    if not is_unresolved(decoding_type) and decoding_type not in ("Eagle3", "Eagle"):  # Eagle is the older name
        options.add_failure("cannot run an EAGLE-3 draft with this decoding_type", "Set decoding_type: Eagle3.")


def _flags(options: Options, config: Mapping[Any, Any], speculative: Mapping[Any, Any]) -> Flags:
    tp = options.number("--tp_size") or options.positive_integer(_TP_KEY, config.get(_TP_KEY))
    stages = options.number("--pp_size") or options.positive_integer(_PP_KEY, config.get(_PP_KEY))
    has_attention_dp = options.has("--enable_attention_dp") or config.get("enable_attention_dp") is True
    return Flags(
        tp=1 if tp and has_attention_dp else tp,  # with data-parallel attention, each GPU holds the whole draft
        stages=stages or 1,
        draft_tokens=options.positive_integer("max_draft_len", speculative.get("max_draft_len")),
        taps=_taps(options, speculative.get(_LAYERS)),
        remote_code=options.has("--trust_remote_code") or config.get("trust_remote_code") is True,
    )


def _taps(options: Options, layers: object) -> Taps | None:
    """Convert the value of eagle3_layers_to_capture, which counts layers from 0, into taps."""
    if layers is None:
        return None
    if isinstance(layers, list | set) and layers and all(type(layer) is int and layer >= 0 for layer in layers):
        return ascending(shifted(tuple(layers)))
    cause = f"{_LAYERS} is not a list of non-negative layer numbers"
    options.add_unknown(cause, f"Write {_LAYERS} as `eagle3-spec launch` prints it.")
    return None
