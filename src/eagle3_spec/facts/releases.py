"""What one release of an engine has and does."""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from eagle3_spec.report.validation import Evidence

Feature = Literal[
    "several-layers",  # SGLang builds more than one layer
    "yarn-mscale",  # YaRN's amplitude follows mscale and mscale_all_dim
    "draft-quantisation",  # the draft need not be quantised as the target is
    "zeroed-output-bias",  # in SGLang the bias of o_proj starts as zeros, so it need not be stored
    "numbered-names",  # SGLang loads layers.0 as well as midlayer
    "window-flag",  # SGLang has --speculative-draft-window-size
    "draft-backend-flag",  # SGLang has --speculative-draft-attention-backend
    "serve-command",  # SGLang has `sglang serve`
    "aux-ids",  # vLLM reads the top-level ids
    "other-drafters-ids",  # without those, vLLM reads target_layer_ids
    "nested-ids-in-one-runner",  # without those, vLLM's V1 model runner reads the ids in eagle_config, and V2 does not
    "own-embedding-and-head",  # vLLM keeps a stored embedding table and head
    "dynamic-rope",  # vLLM leaves the base of dynamic RoPE as it is
    "long-rope-throughout",  # on a server with a long context, vLLM uses longrope's long factors at every position
    "unscaled-mla-yarn",  # an attention_factor of 1 keeps vLLM from scaling MLA's attention for YaRN
    "extends-positions",  # vLLM raises the draft's max_position_embeddings to the server's context
    "rope-limit",  # where it cannot raise them, vLLM shortens the server's context to the draft's
    "yarn-limit",  # for YaRN, that limit is the length of the RoPE table
    "v1-runner-unless-dense",  # vLLM may choose its V1 model runner for a target that is not dense
]
LoaderFeature = Literal[
    "no-map-at-full-vocabulary",  # it has no parameter for d2t if the draft has the whole vocabulary
    "skips-unused-biases",
    "skips-unused-input-norm",
    "skips-unknown-tensors",  # it skips any tensor outside the stacked projections that it has no parameter for
]


@dataclass(frozen=True)
class Capture:
    """How a target class captures its aux hidden states."""

    numbering: Literal["as-given", "add-one", "first-id", "last-id"] = "add-one"
    """first-id adds one only if the first id is 1. last-id adds one unless the largest id is the number of layers."""
    default_shift: int = 0
    """What it adds to each of the usual default taps."""
    first_tap: bool = True
    """It can capture tap 0, the embeddings."""
    last_tap: bool = True
    """It can capture the state after its last layer."""
    whole_state: bool = True
    """False if it captures only what the last layer added, without the residual stream."""
    pipeline: bool = False
    """It passes the states from one pipeline stage to the next."""


@dataclass(frozen=True, kw_only=True)
class Release:
    version: str
    evidence: Evidence
    transformers: int = 5
    """The major version of transformers that it runs on."""
    features: Set[Feature] = frozenset()
    draft_classes: Mapping[str, str] = field(default_factory=dict)
    """The kind of layer that each class name builds: llama, qwen3 or mla. Empty if the name is ignored."""
    draft_keys: Mapping[str, Sequence[str]]
    """The config keys that the draft class of each kind reads, and those that it copies from the speculators layout.
    A dot separates the parts of a nested key."""
    partly_traced: Sequence[str] = ()
    """The kinds whose constructor was not traced to its end, so that they may read other keys too."""
    keys_on_by_default: Sequence[str] = ()
    """The keys that a draft class takes to be true if the config does not have them."""
    biases: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    """For each kind, the modules that get a bias from each config key."""
    loaders: Mapping[str, Sequence[LoaderFeature]] = field(default_factory=dict)
    """What the weight loader of each kind of draft class does, in vLLM."""
    rope_keys: Sequence[str] = ()
    """The names that its code for RoPE mentions, among them every key of the RoPE object that it reads."""
    targets: Mapping[str, Capture]
    refused: Sequence[str] = ()
    """The classes that it serves, but cannot capture from. Any other class gets the verdict unknown."""
    undetermined: Sequence[str] = ()
    """The classes that it serves, and of which the derivation could not tell whether they capture."""
    model_types: Sequence[str] = ()
    """If there are any, the target's model_type must contain one of them."""
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of each `attention-backend` in SGLang, and of each `tokenizer` and `pre-tokenizer` in llama.cpp."""
    server_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The attention `backends` by GPU and a forced `dtype`, for a class, a variant of it, or dense and mla."""

    def reads(self, kind: str, key: str) -> bool | None:
        """None if the facts do not tell."""
        if key in self.draft_keys.get(kind, ()):
            return True
        return None if kind in self.partly_traced else False

    def capture(self, architecture: str) -> Capture:
        """A class that is not known is taken to be an ordinary one."""
        return self.targets.get(architecture, Capture())


@cache
def read_facts(name: str) -> Any:
    return json.loads((Path(__file__).parent / f"{name}.json").read_bytes())


def known_versions(engine: str) -> list[str]:
    """From the oldest to the newest."""
    return list(read_facts("releases")[engine]["known"])


@cache
def load_release(engine: str, version: str | None = None) -> Release:
    """By default the newest."""
    version = version or known_versions(engine)[-1]
    facts = read_facts(f"{engine}/{version}")
    targets: dict[str, Capture] = {}
    for group in facts["targets"]:
        capture = Capture(**{key: value for key, value in group.items() if key != "classes"})
        targets |= dict.fromkeys(group["classes"], capture)
    evidence: Evidence = "run" if version in read_facts("releases")[engine]["run"] else "source"
    return Release(
        **facts | {"version": version, "evidence": evidence, "targets": targets, "features": {*facts["features"]}}
    )
