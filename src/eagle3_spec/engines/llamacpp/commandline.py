"""Read llama-server's command line, and the GGUF conversions before it. This follows llama.cpp's common/arg.cpp."""

import os
from collections.abc import Iterator

from eagle3_spec.engines.commandline import ServerInvocation
from eagle3_spec.engines.commandline.options import NO_DRAFT, NO_TARGET, Options
from eagle3_spec.engines.flags import Flags, Serving
from eagle3_spec.facts.parsers import Flag, ParserFacts, flags_by_name, load_parser

_SPEC_TYPE = "--spec-type"
_EAGLE3 = "draft-eagle3"
_MAX_TOKENS = "--spec-draft-n-max"
_DRAFT_HINT = "Pass the draft's file with -md."
_CONVERTER = "convert_hf_to_gguf.py"
_CHECKED_CONVERTER_FLAGS = ("--outfile", "--target-model-dir", "--outtype")
# The flags that choose the target without naming its file.
_OTHER_TARGET_FLAGS = ("--hf-repo", "--model-url", "--docker-repo", "--models-preset", "--models-dir")


def read(invocation: ServerInvocation, release: str) -> tuple[Serving, Flags]:
    """Return the models that the command serves and its flags, as this release parses them."""
    facts = load_parser("llama.cpp", release)
    options = Options("llama.cpp", facts.flags, syntax="llama.cpp", invocation=invocation)
    # llama.cpp also accepts underscores in a flag's name.
    words = [word.replace("_", "-") if word.replace("_", "-") in facts.flags else word for word in invocation.words]
    options.parse([*_arguments_from_environment(invocation, facts), *words])
    draft = options.raw_allowing_typo("--model-draft")
    target = options.raw_allowing_typo("--model")
    options.check_path("draft", draft)
    options.check_path("target", target)
    has_other_target = any(facts.flags[name].setting in options.values for name in _OTHER_TARGET_FLAGS)
    types = _speculative_types(options, facts)
    # Without -md, llama.cpp may still get a draft from a repository or a preset, which cannot be read here.
    if not draft and (options.has("--hf-repo-draft") or options.has("--models-preset") or (has_other_target and types)):
        options.report_unreadable_flags("the draft comes from a repository or a preset", _DRAFT_HINT)
    if options.is_complete:
        if not target and not has_other_target:
            options.add_failure(NO_TARGET, "Pass the target's file with -m.")
        _check_draft(options, draft, types)
    if options.text(_MAX_TOKENS) == "0":
        options.add_degradation(f"drafts no tokens because of {_MAX_TOKENS} 0", f"Set {_MAX_TOKENS} 3.")
        draft_tokens = None
    else:
        draft_tokens = options.number(_MAX_TOKENS)
    # If the script converts a checkpoint first, check that checkpoint, because the GGUF may not exist yet.
    checkpoints = dict(_conversions(options, facts, draft))
    draft, target = (path and checkpoints.get(os.path.normpath(path), path) for path in (draft, target))
    return Serving(draft, None, target, None), options.finish(Flags(draft_tokens=draft_tokens))


def _arguments_from_environment(invocation: ServerInvocation, facts: ParserFacts) -> Iterator[str]:
    """Yield the flag and the value for each variable that sets a flag, such as LLAMA_ARG_MODEL."""
    for name, flag in facts.flags.items():
        if name == flag.setting and flag.nargs == 1 and flag.variable and flag.variable in invocation.environment:
            yield from (name, invocation.environment[flag.variable])


def _speculative_types(options: Options, facts: ParserFacts) -> list[str] | None:
    """Return the types from every use of --spec-type, or None if a value contains an unknown variable."""
    options.lookup(_SPEC_TYPE)  # marks the flag as checked
    texts = [options.resolved(_SPEC_TYPE, values[0]) for name, values in options.used_flags if name == _SPEC_TYPE]
    if None in texts:
        return None
    type_lists = [text.split(",") for text in texts]
    if any(name not in facts.lists["speculative-types"] for names in type_lists for name in names):
        options.add_unsupported(f"does not recognise a value of {_SPEC_TYPE}", f"Set {_SPEC_TYPE} {_EAGLE3}.")
    # A list that contains "none" turns no type on.
    return [name for names in type_lists if "none" not in names for name in names]


def _check_draft(options: Options, draft: str | None, types: list[str] | None) -> None:
    if not draft:
        options.add_degradation(NO_DRAFT, _DRAFT_HINT)
    if types is not None and _EAGLE3 not in types:
        reason = f"does not run the draft as EAGLE-3 without {_SPEC_TYPE} {_EAGLE3}"
        options.add_degradation(reason, f"Set {_SPEC_TYPE} {_EAGLE3}.")


def _conversions(options: Options, facts: ParserFacts, draft: str | None) -> Iterator[tuple[str, str]]:
    """Check each earlier call of convert_hf_to_gguf.py, and yield (the GGUF it writes, the checkpoint it reads)."""
    converter_flags = flags_by_name(Flag(**fields) for fields in facts.lists["converter-flags"])
    for words in options.invocation.earlier_commands:
        index = next((index for index, word in enumerate(words[:5]) if word.endswith(_CONVERTER)), None)
        if index is None:
            continue
        converter = Options("llama.cpp", converter_flags, max_positionals=1, invocation=options.invocation)
        converter.parse(words[index + 1 :])
        for issue in (*converter.errors, *converter.unsupported):
            options.add_parse_error(f"has no GGUF to load, because {_CONVERTER} {issue.reason}", str(issue.fix))
        output = converter.raw_allowing_typo("--outfile")
        if not output or not converter.positionals:
            continue
        yield os.path.normpath(output), converter.positionals[0]
        is_draft = draft and os.path.normpath(output) == os.path.normpath(draft)
        if is_draft and converter.is_complete and not converter.has("--target-model-dir"):
            fix = f"Add --target-model-dir to {_CONVERTER}."
            options.add_failure("cannot convert the draft without its target", fix)
        names = [name for name, _ in converter.used_flags if name not in _CHECKED_CONVERTER_FLAGS]
        options.unchecked += [f"{name} of {_CONVERTER}" for name in names]
