"""The commands, grouped by the user's job as `--help` lists them."""

from typing import NamedTuple


class Subcommand(NamedTuple):
    module: str
    """The module in `cli/` that defines the command's `add_NAME_arguments` and `run_NAME`."""
    summary: str
    example: str = ""
    """Typical arguments, for the command's help."""


GROUPS = {
    "before training": {
        "init": Subcommand(
            "training", "Write the config of a new draft for your target model.", "--target org/model > config.json"
        ),
        "synth": Subcommand(
            "training",
            "Write a draft with random weights, to test a pipeline.",
            "test-draft --profile kimi-k2-instruct",
        ),
    },
    "before publishing": {
        "validate": Subcommand(
            "validate", "Check a draft, and whether the engines will serve it.", "my-draft --target org/model"
        ),
        "fix": Subcommand("publishing", "Write a corrected copy of a draft.", "my-draft fixed --target org/model"),
        "diff": Subcommand(
            "publishing", "Compare two epochs, or a draft and its conversion.", "run/epoch_1 run/epoch_2"
        ),
        "inspect": Subcommand(
            "publishing", "Show the sizes, settings and memory of drafts, or write a model card.", "my-draft --tp 8"
        ),
        "profile": Subcommand(
            "publishing",
            "Save a good draft's settings, to check later drafts against.",
            "my-draft --output profile.json",
        ),
    },
    "measuring the benefit": {
        "vocab": Subcommand(
            "payoff",
            "Choose a draft vocabulary, or measure how much of your text it covers.",
            "my-draft --target org/model --text chats.jsonl",
        ),
        "probe": Subcommand(
            "probe",
            "Measure the accept length, here or on a server, and find out why it is low.",
            "my-draft --target org/model --prompts chats.jsonl",
        ),
        "estimate": Subcommand(
            "payoff",
            "Estimate the speed-up on your GPUs, and the accept length that breaks even.",
            "my-draft --target org/model --gpu H200 --engine vllm --accept-length 2.6",
        ),
    },
    "serving": {
        "launch": Subcommand(
            "serving",
            "Print the command that serves a draft in your engine.",
            "my-draft --target org/model --engine vllm",
        ),
    },
    "reference": {
        "explain": Subcommand("reference", "Explain a rule, or a term that a report uses.", "accept length"),
        "rules": Subcommand("reference", "List the rules."),
        "schema": Subcommand("reference", "Print a JSON Schema, or the tensor table.", "config/v2"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
