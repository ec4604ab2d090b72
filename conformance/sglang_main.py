"""SGLang's command line, for a CPU without SGLang's native kernels.

The server, the scheduler, the EAGLE worker, the loaders, the attention backend and the caches stay SGLang's own.
"""

import importlib
import multiprocessing
import sys
from unittest import mock

import absent
import offline
import sglang_kernels
import torch


def install_kernels() -> None:
    """Put the plain-torch kernels in place. A call to any other native kernel stops the server."""
    sys.modules["vllm"] = None  # as where SGLang alone is installed
    absent.pretend("sgl_kernel", "torchvision")
    native = torch.ops.sgl_kernel = importlib.import_module("sgl_kernel")
    vars(native).update({name: kernel for name, kernel in vars(sglang_kernels).items() if name.endswith("_cpu")})
    # This module needs the real torchvision as soon as it is imported, and no request has an image.
    sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = importlib.import_module("torchvision.images")


def main() -> None:
    offline.stay_on_loopback()
    install_kernels()
    from sglang.cli.main import main as run_sglang
    from sglang.srt import runtime_context
    from sglang.srt.layers.rotary_embedding import factory

    # SGLang's RoPE factory for a CPU supports only YaRN.
    factory.get_rope_cpu = lambda *values: factory.get_rope(*values[:-1])
    # Without AMX, SGLang falls back to an attention backend that cannot verify draft tokens.
    runtime_context.override_platform(has_amx=True).install()
    # SGLang would spawn its workers. Only forked ones inherit the changes above.
    multiprocessing.set_start_method("fork")
    with mock.patch("multiprocessing.set_start_method"):
        run_sglang()


if __name__ == "__main__":
    main()
