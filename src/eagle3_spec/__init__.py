"""The specification and validator of EAGLE-3 speculative-decoding draft checkpoints.

The names exported here, and `eagle3_spec.runtime.load_draft`, are the public API.
"""

from eagle3_spec.api import validate_checkpoint
from eagle3_spec.errors import CannotCheckError, Eagle3SpecError, InvalidCheckpointError, UsageError
from eagle3_spec.probe_report import ProbeReport
from eagle3_spec.probing import probe_checkpoint
from eagle3_spec.report import Finding, Report
from eagle3_spec.version import __version__

__all__ = [
    "CannotCheckError",
    "Eagle3SpecError",
    "Finding",
    "InvalidCheckpointError",
    "ProbeReport",
    "Report",
    "UsageError",
    "__version__",
    "probe_checkpoint",
    "validate_checkpoint",
]
