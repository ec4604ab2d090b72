"""Run a trainer's own command on a CPU. Only the parts that need a GPU, or are very slow without one, are replaced.

python -m conformance.cpu_trainer specforge train -c run.yaml ...
python -m conformance.cpu_trainer speculators train ...
"""

import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import torch


def _cross_entropy(logits, target_probabilities, mask):
    """Return the mean cross-entropy against the target's distribution. Masked positions count as 0."""
    return -(logits.float().log_softmax(-1) * target_probabilities * mask).sum(-1).mean()


def _linear_in_float32(inputs, weight, bias=None):
    """Multiply in float32, because bfloat16 is many times slower on most CPUs."""
    return (inputs.float() @ weight.float().T + (0 if bias is None else bias)).to(inputs.dtype)


def prepare_specforge() -> None:
    """Replace SpecForge's loss, which is a Triton kernel."""
    torch.nn.functional.linear = _linear_in_float32
    sys.modules["specforge.core.loss"] = SimpleNamespace(LogSoftmaxLoss=SimpleNamespace(apply=_cross_entropy))


def prepare_speculators() -> None:
    """Make speculators use the CPU as its device."""
    from speculators.train import trainer

    trainer.get_local_rank = lambda: "cpu"
    torch.accelerator.synchronize = lambda *_: None


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    {"specforge": prepare_specforge, "speculators": prepare_speculators}[sys.argv[0]]()
    (script,) = entry_points(group="console_scripts", name=sys.argv[0])
    sys.exit(script.load()())
