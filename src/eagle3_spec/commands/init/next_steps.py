"""The commands that lead from a new config to a release."""

from eagle3_spec.algorithms.training import NewDraft, Step
from eagle3_spec.commands.init import Proposal
from eagle3_spec.commands.init.attention import gpus_per_node
from eagle3_spec.commands.launch import model_argument
from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.wording import flag, listing, shell_join

# A target with at least this hidden size is assumed to need all the GPUs of a node.
_LARGE_HIDDEN_SIZE = 6144


def next_steps(proposal: Proposal, config_path: str) -> list[Step]:
    target = proposal.target
    argument = model_argument(target.location, "TARGET", engine_for("vllm"), hide_local_paths=False)
    is_large = target.spec.hidden_size >= _LARGE_HIDDEN_SIZE or not target.spec.dense
    gpus = gpus_per_node(target.spec) if is_large else 1
    training = proposal.trainer.steps(NewDraft(proposal.spec, config_path, target, argument.path, gpus))

    shared_flags = [*training.flags, "--target", argument.path]
    commands = [shell_join(["eagle3-spec", "validate", training.result, *shared_flags])]
    text = "Check the result."
    if engines := proposal.fixable_engines:
        only_engine = flag("--engine", ",".join(engines) if len(engines) < len(DEFAULT_ENGINES) else None)
        fix = ["eagle3-spec", "fix", training.checkpoint, "release", *shared_flags, *only_engine, *training.fix_flags]
        commands.append(shell_join(fix))
        text = f"Check the result, and write a release for {listing(engine_for(key).title for key in engines)}."
    placeholders = [Step(argument.note, [])] if argument.note else []
    return [*placeholders, *training.steps, Step(text, commands)]
