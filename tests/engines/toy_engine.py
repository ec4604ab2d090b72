"""A minimal example engine. It reads its taps from `toy_taps`, ignores norm_output, and splits only the query heads."""

from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.config import reject_speculators_config, spec_through_transformers
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.facts.releases import Capture, Release
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import flag, shell_join

TARGETS = {"LlamaForCausalLM": Capture()}
KEYS = {"1.0": ["rms_norm_eps"], "2.0": ["rms_norm_eps", "fc_norm", "logit_scale"]}
RELEASES = {
    version: Release(version=version, evidence="source", draft_keys={"llama": keys}, targets=TARGETS)
    for version, keys in KEYS.items()
}


class Toy(Engine):
    algorithms = ("eagle3",)
    name = "toy"
    title = "Toy"
    known_versions = staticmethod(lambda: list(RELEASES))
    load = staticmethod(RELEASES.get)

    def build(self, draft, flags):
        reject_speculators_config(draft)
        return spec_through_transformers(self.release, draft, "llama", draft.from_config.rope)

    def parameter_for(self, stored, in_engine, parameters):
        name = stored.replace("midlayer.", "layers.0.")
        if name not in (*parameters, "t2d"):
            raise EngineFailure(f"has no parameter for {stored}")
        return None if name == "t2d" else name

    def target_tensor_for(self, name, draft, in_engine, is_stored):
        return name if name == EMBEDDING and not is_stored else None

    def taps(self, draft, flags):
        return tuple(draft.parsed.data.get("toy_taps", ())) or super().taps(draft, flags)

    def splits(self, spec, tp):
        return {"num_attention_heads": spec.num_attention_heads % tp == 0}

    def required_config_edits(self, draft, taps):
        yield from super().required_config_edits(draft, taps)
        if taps and self.launched_taps(draft) != taps:
            yield ("toy_taps",), list(taps), "Toy reads the taps here"

    def command(self, serving, flags):
        return shell_join(["toy", serving.target, "--draft", serving.draft, *flag("--gpus", flags.tp)])
