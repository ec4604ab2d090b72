"""Where a finding lies, for tools that want a path in the repository and a line."""

from pathlib import Path

from eagle3_spec.report import Finding, Report


def anchor(report: Report, finding: Finding, root: Path) -> tuple[Path, int] | None:
    """None for the Hub. Weights have no lines and are seldom in git, so their findings go on the config."""
    if report.folder is None:
        return None
    in_weights = finding.file is None or finding.file.endswith((".safetensors", ".bin", ".pt"))
    path = Path(report.folder, "config.json" if in_weights else str(finding.file))
    return path.relative_to(root) if path.is_relative_to(root) else path, finding.line or 1
