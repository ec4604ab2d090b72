"""The specification and validator of EAGLE-3 speculative-decoding draft checkpoints.

The names exported here, and `eagle3_spec.runtime.load_draft`, are the public API.
"""

# Each name is imported on first use, for two reasons. A call loads only the code of its own command. And `python -m`
# can remove the working directory from the module path before anything is imported from it.
TYPE_CHECKING = False  # for the second reason, not even `typing` is imported
if TYPE_CHECKING:
    from eagle3_spec.commands.card import model_card
    from eagle3_spec.commands.diff import compare_checkpoints
    from eagle3_spec.commands.estimate import estimate_speedup
    from eagle3_spec.commands.fix import fix_checkpoint
    from eagle3_spec.commands.init import draft_config
    from eagle3_spec.commands.inspect import inspect_checkpoint
    from eagle3_spec.commands.launch import launch_command
    from eagle3_spec.commands.probe import probe_checkpoint, rank_checkpoints
    from eagle3_spec.commands.probe.server import probe_server
    from eagle3_spec.commands.validate import validate_checkpoint
    from eagle3_spec.commands.vocab import vocab_coverage
    from eagle3_spec.errors import CannotCheckError, Eagle3SpecError, InvalidCheckpointError, UsageError
    from eagle3_spec.report.diff import Comparison
    from eagle3_spec.report.estimate import SpeedupEstimate
    from eagle3_spec.report.fix import FixResult
    from eagle3_spec.report.inspection import Inspection
    from eagle3_spec.report.launch import Launch
    from eagle3_spec.report.probe import ProbeReport, Ranking
    from eagle3_spec.report.validation import Finding, Report
    from eagle3_spec.report.vocab import VocabReport
    from eagle3_spec.version import __version__

__all__ = [
    "CannotCheckError",
    "Comparison",
    "Eagle3SpecError",
    "Finding",
    "FixResult",
    "Inspection",
    "InvalidCheckpointError",
    "Launch",
    "ProbeReport",
    "Ranking",
    "Report",
    "SpeedupEstimate",
    "UsageError",
    "VocabReport",
    "__version__",
    "compare_checkpoints",
    "draft_config",
    "estimate_speedup",
    "fix_checkpoint",
    "inspect_checkpoint",
    "launch_command",
    "model_card",
    "probe_checkpoint",
    "probe_server",
    "rank_checkpoints",
    "validate_checkpoint",
    "vocab_coverage",
]
_MODULE_OF = {
    "compare_checkpoints": "commands.diff",
    "fix_checkpoint": "commands.fix",
    "draft_config": "commands.init",
    "inspect_checkpoint": "commands.inspect",
    "launch_command": "commands.launch",
    "model_card": "commands.card",
    **dict.fromkeys(("probe_checkpoint", "rank_checkpoints"), "commands.probe"),
    "probe_server": "commands.probe.server",
    "vocab_coverage": "commands.vocab",
    "estimate_speedup": "commands.estimate",
    "validate_checkpoint": "commands.validate",
    **dict.fromkeys(("CannotCheckError", "Eagle3SpecError", "InvalidCheckpointError", "UsageError"), "errors"),
    "Comparison": "report.diff",
    "FixResult": "report.fix",
    "Inspection": "report.inspection",
    "Launch": "report.launch",
    **dict.fromkeys(("ProbeReport", "Ranking"), "report.probe"),
    "VocabReport": "report.vocab",
    "SpeedupEstimate": "report.estimate",
    **dict.fromkeys(("Finding", "Report"), "report.validation"),
    "__version__": "version",
}

if not TYPE_CHECKING:  # otherwise a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
