"""Check our verdicts against the real code of the engines and trainers, on a CPU.

Run these modules from the repository's root, as in `python -m conformance.run`. The Makefile sets up their environment.

    run             Compare our verdicts with the loaders of the newest engine releases.
    matrix          Store what the loader of every known release does with each generated draft.
    parser_answers  Store how the engines' own argument parsers read generated command lines.
    served          Serve a trained draft with a real server, and compare the result with the probe.
    trainers        Let the real trainers build and save drafts from the configs that `init` writes.

`run` and `matrix` describe their work as jobs (jobs.py). The jobs run in a separate process for each engine
(vllm_worker.py, sglang_worker.py and llamacpp_worker.py), where GPU code is replaced by stubs.py and torch_kernels.py.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
