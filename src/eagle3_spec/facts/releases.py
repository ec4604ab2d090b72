"""The facts about one release of an engine: the classes that it has, the keys that it reads, and how it behaves."""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from eagle3_spec.report.validation import Evidence

Feature = Literal[
    "several-layers",  # SGLang can build a draft with more than one layer
    "yarn-mscale",  # YaRN's amplitude depends on mscale and mscale_all_dim
    "draft-quantisation",  # the draft's quantisation can differ from the target's
    "zeroed-output-bias",  # SGLang initialises the bias of o_proj to zeros, so a checkpoint can leave it out
    "numbered-names",  # SGLang loads tensors named layers.0 as well as midlayer
    "window-flag",  # SGLang has --speculative-draft-window-size
    "draft-backend-flag",  # SGLang has --speculative-draft-attention-backend
    "serve-command",  # SGLang has `sglang serve`
    "aux-ids",  # vLLM reads the top-level eagle_aux_hidden_state_layer_ids
    "reads-target-layer-ids",  # without the key of aux-ids, vLLM reads target_layer_ids
    "nested-ids-in-one-runner",  # without the key of aux-ids, only vLLM's V1 model runner reads eagle_config's ids
    "shares-only-missing-tensors",  # vLLM uses the draft's own embedding table and lm_head if the checkpoint has them
    "dynamic-rope",  # vLLM does not rescale the base of dynamic RoPE
    "long-rope-throughout",  # on a server with a long context, vLLM uses longrope's long factors at every position
    "unscaled-mla-yarn",  # an attention_factor of 1 stops vLLM from scaling MLA's attention for YaRN
    "extends-positions",  # vLLM raises the draft's max_position_embeddings to the server's context length
    "rope-limit",  # if the draft's RoPE type cannot be extended, vLLM lowers the server's context to the draft's
    "yarn-limit",  # for YaRN, vLLM lowers the server's context to the length of the draft's RoPE table
    "v1-runner-unless-dense",  # vLLM may choose its V1 model runner for a target that is not dense
]
LoaderFeature = Literal[
    "no-map-at-full-vocabulary",  # the class has no parameter for d2t if the draft has the target's whole vocabulary
    "skips-unused-biases",
    "skips-unused-input-norm",
    "skips-unknown-tensors",  # the loader skips unexpected tensors, unless they are parts of a stacked projection
]


@dataclass(frozen=True)
class Capture:
    """How an engine's class for a target captures the aux hidden states that the draft reads.

    A tap says where such a state is taken: tap t is the target's hidden state after t layers.
    """

    numbering: Literal["as-given", "add-one", "first-id", "last-id"] = "add-one"
    """How the class turns the config's layer ids into taps.

    first-id adds one only if the first id is 1. last-id adds one unless the largest id equals the number of layers.
    """
    default_shift: int = 0
    """The number that the class adds to each of the usual default taps."""
    first_tap: bool = True
    """Whether the class can capture tap 0, the embeddings."""
    last_tap: bool = True
    """Whether the class can capture the hidden state after its last layer."""
    whole_state: bool = True
    """False if the class captures only what the layer added, without the residual stream."""
    pipeline: bool = False
    """Whether the class passes the aux hidden states from one pipeline stage to the next."""


@dataclass(frozen=True, kw_only=True)
class Release:
    """One known release of an engine. Several fields are keyed by layer kind, such as llama, mla or dflash."""

    version: str
    evidence: Evidence
    """`run` if the release's real loader was run on the test matrix, or `source` if only its code was analysed."""
    transformers: int = 5
    """The major version of transformers that the release uses."""
    features: Set[Feature] = frozenset()
    draft_classes: Mapping[str, str] = field(default_factory=dict)
    """The layer kind that each draft class builds. Empty if the engine ignores the class name."""
    draft_keys: Mapping[str, Sequence[str]]
    """The config keys that the draft class reads, by layer kind. A dot separates the parts of a nested key.

    The entry `speculators` lists the top-level keys that the engine copies from a speculators config.
    """
    partly_traced: Sequence[str] = ()
    """The layer kinds whose constructor could not be traced to the end, so that they may read other keys too."""
    keys_on_by_default: Sequence[str] = ()
    """The keys that a draft class treats as true if the config does not set them."""
    biases: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    """The modules that get a bias, by layer kind and then by the config key that turns the bias on."""
    loaders: Mapping[str, Sequence[LoaderFeature]] = field(default_factory=dict)
    """The behaviour of vLLM's weight loader, by layer kind."""
    rope_keys: Sequence[str] = ()
    """The names that appear in the release's RoPE code, which include every RoPE option that it reads."""
    targets: Mapping[str, Capture]
    """The target classes that can capture aux hidden states."""
    refused: Sequence[str] = ()
    """The target classes that cannot capture them. Any class outside `targets` and `refused` is unknown."""
    undetermined: Sequence[str] = ()
    """The target classes for which `make engines` could not tell."""
    model_types: Sequence[str] = ()
    """The target's model_type must contain one of these words. Empty if the release accepts any model_type."""
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The valid values of `attention-backend` in SGLang, and of `tokenizer` and `pre-tokenizer` in llama.cpp."""
    server_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """SGLang's attention `backends` by GPU, and any `dtype` that it forces.

    A key is a target class, a class and its variant, or `dense` or `mla` for the general defaults.
    """

    def reads(self, layer_kind: str, key: str) -> bool | None:
        """Return whether the draft class reads a config key, or None if the facts do not say."""
        if key in self.draft_keys.get(layer_kind, ()):
            return True
        return None if layer_kind in self.partly_traced else False

    def capture(self, architecture: str) -> Capture:
        """Return how a target class captures aux hidden states, assuming the usual way for an unknown class."""
        return self.targets.get(architecture, Capture())


@cache
def read_facts(name: str) -> Any:
    return json.loads((Path(__file__).parent / f"{name}.json").read_bytes())


def known_versions(engine: str) -> list[str]:
    """Return the versions of the engine's known releases, oldest first."""
    return list(read_facts("releases")[engine]["known"])


@cache
def load_release(engine: str, version: str | None = None) -> Release:
    """Return a known release, by default the newest."""
    version = version or known_versions(engine)[-1]
    facts = read_facts(f"{engine}/{version}")
    targets = _targets(facts["targets"])
    evidence: Evidence = "run" if version in read_facts("releases")[engine]["run"] else "source"
    converted = {"version": version, "evidence": evidence, "targets": targets, "features": {*facts["features"]}}
    return Release(**facts | converted)


def has_block_facts(engine: str, version: str) -> bool:
    """Return whether this release was run with DFlash and DSpark drafts."""
    return version in read_facts("releases")[engine].get("run_with_block_drafts", ())


@cache
def load_block_release(engine: str, version: str) -> Release:
    """Return a known release with the facts about its DFlash and DSpark classes, in place of those about EAGLE-3's."""
    release = load_release(engine, version)
    if not has_block_facts(engine, version):
        return replace(release, evidence="source", draft_classes={})
    facts = read_facts(f"{engine}/{version}-dflash")
    targets = _targets(facts["targets"]) if "targets" in facts else release.targets
    return replace(release, **facts | {"targets": targets})


def _targets(groups: list[dict[str, Any]]) -> dict[str, Capture]:
    targets: dict[str, Capture] = {}
    for group in groups:
        capture = Capture(**{key: value for key, value in group.items() if key != "classes"})
        targets |= dict.fromkeys(group["classes"], capture)
    return targets
