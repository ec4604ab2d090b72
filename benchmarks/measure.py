"""Time whole processes, and record their peak memory."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

CLI = [sys.executable, "-m", "eagle3_spec"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float


def run_once(command: list, status: int = 0) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, raw_status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(raw_status)
    if process.returncode != status:
        sys.exit(f"{command} exited with {process.returncode}, not {status}")
    return Cost(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def compile_package() -> None:
    """pip compiles what it installs, torch included. A checkout has no bytecode under PYTHONDONTWRITEBYTECODE."""
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)


def compare(commands: dict[str, list], rounds: int = 5, status: int = 0, between=None) -> dict[str, Cost]:
    """The median time and the highest peak. The commands take turns, after one round to warm the caches."""
    compile_package()
    costs = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            costs[name].append(run_once(command, status))
            if between:
                between()
    return {
        name: Cost(statistics.median(cost.seconds for cost in runs[1:]), max(cost.mebibytes for cost in runs[1:]))
        for name, runs in costs.items()
    }


def table(header: list[str], rows: list[list]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def against(value: float, limit: float, unit: str, digits: int = 2) -> str:
    return f"{value:,.{digits}f} {unit} ({'at most' if value <= limit else 'MISSES'} {limit:,g})"
