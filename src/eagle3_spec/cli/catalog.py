"""The commands, grouped by the user's job as `--help` lists them."""

from typing import NamedTuple


class Subcommand(NamedTuple):
    module: str
    """The module in `cli/` that defines the command's `add_NAME_arguments` and `run_NAME`."""
    summary: str


GROUPS = {
    "before training": {
        "init": Subcommand("training", "Write the config of a new draft for your target model."),
        "synth": Subcommand("training", "Write a draft with random weights, to test a pipeline."),
    },
    "before publishing": {
        "validate": Subcommand("validate", "Check a draft, and whether the engines will serve it."),
        "fix": Subcommand("publishing", "Write a corrected copy of a draft."),
        "probe": Subcommand("publishing", "Measure the accept length, and find out why it is low."),
        "diff": Subcommand("publishing", "Compare two epochs, or a draft and its conversion."),
        "inspect": Subcommand("publishing", "Show the sizes, settings and memory of drafts."),
        "profile": Subcommand("publishing", "Save a good draft's settings, to check later drafts against."),
    },
    "serving": {
        "launch": Subcommand("serving", "Print the command that serves a draft in your engine."),
    },
    "reference": {
        "explain": Subcommand("reference", "Explain a rule, or a term that a report uses."),
        "rules": Subcommand("reference", "List the rules."),
        "schema": Subcommand("reference", "Print a JSON Schema, or the tensor table."),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
