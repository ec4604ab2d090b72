"""What the two engines' workers share: a process for each job, and the judging of its outputs."""

import ipaddress
import json
import multiprocessing
import shlex
import sys
import traceback
from pathlib import Path

import torch
from torch.nn import functional

# Right loads differ from float32 by under 2%, which is bfloat16's rounding.
TOLERANCE = 0.03


def stay_on_loopback() -> None:
    def audit(event, arguments):
        address = (
            arguments[1]
            if event in ("socket.connect", "socket.sendto")
            else arguments
            if event == "socket.getaddrinfo"
            else None
        )
        if isinstance(address, tuple) and address[0] not in (None, "localhost") and not _is_loopback(address[0]):
            raise PermissionError(f"the conformance run stays on loopback, and does not reach {address[0]}")

    sys.addaudithook(audit)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class PlainAttention(torch.nn.Module):
    """In place of the paged kernel, which needs a GPU and a scheduler."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, *tensors, **_):
        q, k, v = (tensor.reshape(len(tensor), -1, self.head_dim).transpose(0, 1) for tensor in tensors[:3])
        return (
            functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        )


def use_plain_attention(draft) -> None:
    for layer in draft.model.layers:
        layer.self_attn.attn = PlainAttention(layer.self_attn.head_dim)


def _differences(outputs: dict, intent: dict) -> dict:
    found = {}
    for key in ("logits", "carried"):
        alike = outputs[key].shape == intent[key].shape
        found[key] = float((outputs[key].float() - intent[key]).norm() / intent[key].norm()) if alike else float("inf")
    same_tokens = outputs["tokens"].dtype == torch.int64 and torch.equal(outputs["tokens"], intent["tokens"])
    return found | {"tokens": 0.0 if same_tokens else 1.0}


def _observe(step, target: str, job: dict, pipe) -> None:
    # This fills every torch.empty with NaN, so that a weight which is never loaded shows in the output.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.no_grad():
            outputs = step(target, job["draft"], shlex.split(job["command"]) if job["command"] else None)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        pipe.send({"verdict": "fails", "error": f"{error!r:.200} in {Path(place.filename).name}:{place.lineno}"})
        return
    differences = _differences(outputs, torch.load(job["intent"]))
    right = all(difference < TOLERANCE for difference in differences.values())
    pipe.send({"verdict": "ok" if right else "degrades", "taps": outputs["taps"], "differences": differences})


def serve(step) -> None:
    """The engines keep global state, so each job gets a fork of this process, with the imports done."""
    path = Path(sys.argv[1])
    given, results, context = json.loads(path.read_text()), [], multiprocessing.get_context("fork")
    for job in given["jobs"]:
        ours, theirs = context.Pipe()
        process = context.Process(target=_observe, args=(step, given["target"], job, theirs))
        process.start()
        theirs.close()
        results.append(ours.recv())
        process.kill()
        process.join()
    path.with_suffix(".results").write_text(json.dumps(results))
