"""Read the command line of trtllm-serve, and its --config file. From commands/serve.py."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.options import CONFIG, Options
from eagle3_spec.engines.commandline.parsing import Parsed
from eagle3_spec.engines.commandline.unresolved import is_unresolved
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.parsers import load_parser, parsed_releases
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.wording import suggestion

_SECTION, _LAYERS = "speculative_config", "eagle3_layers_to_capture"
_DRAFT_KEYS = ("speculative_model", "speculative_model_dir")
_SIZES = {"--tp_size": "tensor_parallel_size", "--pp_size": "pipeline_parallel_size"}


def read(line: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    """The flags were read from another commit than `release`, so one that is missing there may still be valid."""
    parser = load_parser("tensorrt-llm", parsed_releases("tensorrt-llm")[-1])
    options = Options(line, Parsed("tensorrt-llm", parser.flags, "click", max_positionals=1))
    options.parsed.parse(line.words)
    target, path = next(iter(options.parsed.positional), None), options.value_allowing_typo(CONFIG)
    config = (options.settings_in(path) if path else None) or {}
    if options.has("--set"):
        options.add_unknown_flags(
            "eagle3-spec does not apply the overrides in --set", f"Write those settings into the {CONFIG} file."
        )
    if (options.text("--backend") or "pytorch") != "pytorch":
        options.add_unknown("only its PyTorch backend is known", "Drop --backend.")
    settings = section if isinstance(section := config.get(_SECTION), dict) else {}
    draft = next((value for key in _DRAFT_KEYS if isinstance(value := settings.get(key), str)), None)
    options.check_path("draft", draft)
    options.check_path("target", target)
    if options.is_complete:
        _check_settings(options, settings, draft, target)
    tp, stages = (options.number(flag) or options.positive(key, config.get(key)) for flag, key in _SIZES.items())
    has_whole_drafts = any([options.has("--enable_attention_dp"), config.get("enable_attention_dp") is True])
    flags = Flags(
        tp=1 if tp and has_whole_drafts else tp,
        stages=stages or 1,
        draft_tokens=options.positive("max_draft_len", settings.get("max_draft_len")),
        taps=_taps(options, settings.get(_LAYERS)),
        remote_code=options.has("--trust_remote_code") or config.get("trust_remote_code") is True,
    )
    checked = (_SECTION, *_SIZES.values(), "enable_attention_dp", "trust_remote_code")
    options.unchecked_keys += [key for key in map(str, config) if key not in checked and key.isidentifier()]
    checked = (*_DRAFT_KEYS, "decoding_type", "max_draft_len", _LAYERS)
    options.unchecked_keys += [
        f"{_SECTION}.{key}" for key in map(str, settings) if key not in checked and key.isidentifier()
    ]
    for key in (key for key in map(str, settings) if key not in checked and key.isidentifier()):
        if close := suggestion(key[:100], checked):
            options.add_unknown(f"{key} in {_SECTION} may be misspelt", f"Correct it, or drop it.{close}")
    serving = Serving(draft, None, target, options.raw("--hf_revision"))
    flags = options.finish(flags)
    doubts = [
        Issue(
            "unknown",
            f"{issue.reason} in the one commit that eagle3-spec knows, but your version may differ",
            fix=issue.fix,
        )
        for issue in flags.unsupported
    ]
    return serving, replace(
        flags, faults=(*flags.faults, *doubts), unsupported=(), is_complete=flags.is_complete and not doubts
    )


def _check_settings(options: Options, settings: Mapping[Any, Any], draft: str | None, target: str | None) -> None:
    if not target:
        options.add_failure("is given no target", "Write the model straight after `trtllm-serve`.")
    if not settings:
        options.add_degradation("is given no draft", f"Use the {CONFIG} file that `eagle3-spec launch` prints.")
        return
    if not draft:
        options.add_failure("is given no draft", f"Set speculative_model in {_SECTION}.")
    if "max_draft_len" not in settings:
        options.add_failure("needs the number of draft tokens", f"Set max_draft_len in {_SECTION}.")
    # Eagle is the earlier name of Eagle3.
    if not is_unresolved(kind := settings.get("decoding_type")) and kind not in ("Eagle3", "Eagle"):
        options.add_failure("does not run an EAGLE-3 draft under this decoding_type", "Set decoding_type: Eagle3.")
    options.if_resolved("decoding_type", kind)


def _taps(options: Options, layers: object) -> Taps | None:
    if layers is None:
        return None
    if isinstance(layers, list | set) and layers and all(type(layer) is int and layer >= 0 for layer in layers):
        return ascending(shifted(tuple(layers)))
    options.add_unknown(f"{_LAYERS} is not a list of layer numbers from 0", f"Write {_LAYERS} as `launch` prints it.")
    return None
