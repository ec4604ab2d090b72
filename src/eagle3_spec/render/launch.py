"""The result of `launch`, where it is more than the command itself."""

from eagle3_spec.engines import ENGINES
from eagle3_spec.render.terminal import safe_line
from eagle3_spec.report.launch import Launch


def engine_label(launch: Launch) -> str:
    return f"{ENGINES[launch.engine].title if launch.engine in ENGINES else launch.engine} {launch.version}"


def launch_refusal(launch: Launch) -> str:
    heading = f"No flag is known to make {engine_label(launch)} serve this draft as intended:"
    return "\n".join([heading, *(safe_line(f"  - {reason}") for reason in launch.obstacles)])
