"""The specification and validator of EAGLE-3 speculative-decoding draft checkpoints.

The names exported here, and `eagle3_spec.runtime.load_draft`, are the public API.
"""

from eagle3_spec import render  # noqa: F401 (it gives each result its text)
from eagle3_spec.commands.diff import compare_checkpoints
from eagle3_spec.commands.fix import fix_checkpoint
from eagle3_spec.commands.init import draft_config
from eagle3_spec.commands.inspect import inspect_checkpoint
from eagle3_spec.commands.launch import launch_command
from eagle3_spec.commands.probe import probe_checkpoint
from eagle3_spec.commands.validate import validate_checkpoint
from eagle3_spec.errors import CannotCheckError, Eagle3SpecError, InvalidCheckpointError, UsageError
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.inspection import Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.report.validation import Finding, Report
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
    "Report",
    "UsageError",
    "__version__",
    "compare_checkpoints",
    "draft_config",
    "fix_checkpoint",
    "inspect_checkpoint",
    "launch_command",
    "probe_checkpoint",
    "validate_checkpoint",
]
