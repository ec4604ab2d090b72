"""The `speculators_config` object, which speculators writes for every algorithm."""

from typing import Annotated

from pydantic import Field

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, optional, required


class Verifier(ConfigModel):
    """The target that the draft was trained for."""

    name_or_path: str | None = optional(
        "The target's id on the Hugging Face Hub. A local path works only on the machine that has it."
    )
    architectures: Annotated[list[str], Field(max_length=16)] | None = optional("The target's model classes.")


class ProposalMethod(ConfigModel):
    """One method of proposing draft tokens."""

    proposal_type: str = optional("The method's name.", "greedy")
    speculative_tokens: f.Size = required(
        "The number of tokens that the draft proposes before the target verifies them."
    )


class SpeculatorsSettings(ConfigModel):
    """The `speculators_config` object."""

    algorithm: str = optional("The drafting algorithm.", "eagle3")
    proposal_methods: Annotated[list[ProposalMethod], Field(max_length=64)] = required(
        "The methods of proposing draft tokens. vLLM uses the first one."
    )
    default_proposal_method: str = optional("The proposal_type to use by default.", "greedy")
    verifier: Verifier = required("The target model.")
