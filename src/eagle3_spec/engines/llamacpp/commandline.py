"""Read llama-server's command line, and the conversions in front of it. From common/arg.cpp."""

import os
from collections.abc import Iterator

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.options import Options
from eagle3_spec.engines.commandline.parsing import Parsed
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.facts.parsers import Flag, Parser, by_name, load_parser

_TYPE, _EAGLE3 = "--spec-type", "draft-eagle3"
_CONVERTER = "convert_hf_to_gguf.py"
_REMOTE_MODELS = ("--hf-repo", "--model-url", "--docker-repo", "--models-preset", "--models-dir")


def read(line: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    parser = load_parser("llama.cpp", release)
    options = Options(line, Parsed("llama.cpp", parser.flags, "llama.cpp"))
    words = [word.replace("_", "-") if word.replace("_", "-") in parser.flags else word for word in line.words]
    options.parsed.parse([*_from_environment(line, parser), *words])
    draft, target = options.value_allowing_typo("--model-draft"), options.value_allowing_typo("--model")
    options.check_path("draft", draft)
    options.check_path("target", target)
    is_remote = any(parser.flags[name].setting in options.parsed.values for name in _REMOTE_MODELS)
    types = _types(options, parser)
    if not draft and (options.has("--hf-repo-draft") or options.has("--models-preset") or (is_remote and types)):
        options.add_unknown_flags(
            "it chooses the draft from a repository or a preset", "Give the draft's file after -md."
        )
    if options.is_complete:
        _check_models(options, draft, bool(target or is_remote), types)
    if options.text("--spec-draft-n-max") == "0":
        options.add_degradation("drafts nothing with --spec-draft-n-max 0", "Set --spec-draft-n-max 3.")
        tokens = None
    else:
        tokens = options.number("--spec-draft-n-max")
    sources = dict(_conversions(options, parser, draft))
    draft, target = (path and sources.get(os.path.normpath(path), path) for path in (draft, target))
    return Serving(draft, None, target, None), options.finish(Flags(draft_tokens=tokens))


def _from_environment(line: ServerInvocation, parser: Parser) -> Iterator[str]:
    for name, flag in parser.flags.items():
        if name == flag.setting and flag.values == 1 and flag.variable and flag.variable in line.environment:
            yield from (name, line.environment[flag.variable])


def _types(options: Options, parser: Parser) -> list[str] | None:
    """Each use of the flag adds to the list. None if a variable hides it."""
    options.has(_TYPE)
    texts = [options.if_resolved(_TYPE, values[0]) for name, values in options.parsed.history if name == _TYPE]
    if None in texts:
        return None
    if not {name for text in texts for name in text.split(",")} <= {*parser.lists["speculative-types"]}:
        options.add_unsupported(f"does not know a type that {_TYPE} names", f"Set {_TYPE} {_EAGLE3}.")
    return [name for text in texts if "none" not in text.split(",") for name in text.split(",")]


def _check_models(options: Options, draft: str | None, has_target: bool, types: list[str] | None) -> None:
    if not has_target:
        options.add_failure("is given no target", "Give the target's file after -m.")
    if not draft:
        options.add_degradation("is given no draft", "Give the draft's file after -md.")
    if types is not None and _EAGLE3 not in types:
        options.add_degradation(
            f"does not run the draft as EAGLE-3 without {_TYPE} {_EAGLE3}", f"Set {_TYPE} {_EAGLE3}."
        )


def _conversions(options: Options, parser: Parser, draft: str | None) -> Iterator[tuple[str, str]]:
    """Each GGUF that an earlier command writes, with the checkpoint that it is converted from."""
    flags = by_name(Flag(**item) for item in parser.lists["converter-flags"])
    for words in options.line.earlier:
        index = next((index for index, word in enumerate(words[:5]) if word.endswith(_CONVERTER)), None)
        if index is None:
            continue
        step = Options(options.line, Parsed("llama.cpp", flags, max_positionals=1))
        step.parsed.parse(words[index + 1 :])
        for issue in (*step.parsed.errors, *step.parsed.unsupported):
            options.add_parse_error(f"gets no GGUF, because {_CONVERTER} {issue.reason}", str(issue.fix))
        if not (output := step.value_allowing_typo("--outfile")) or not step.parsed.positional:
            continue
        yield os.path.normpath(output), step.parsed.positional[0]
        is_draft = draft and os.path.normpath(output) == os.path.normpath(draft)
        if not step.has("--target-model-dir") and is_draft and step.is_complete:
            options.add_failure("cannot convert the draft without its target", f"Give {_CONVERTER} --target-model-dir.")
        checked = ("--outfile", "--target-model-dir", "--outtype")
        options.unchecked_keys += [f"{name} of {_CONVERTER}" for name, _ in step.parsed.history if name not in checked]
