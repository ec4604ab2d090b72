"""The models of a DFlash or DSpark config: the standard config, and the nested config that speculators writes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from eagle3_spec.spec.config import fields as f
from eagle3_spec.spec.config.fields import ConfigModel, description_of, optional, required
from eagle3_spec.spec.config.models import DraftConfig, DraftFields, LayerConfig
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.config.speculators import SpeculatorsSettings

MAX_BLOCK_SIZE = 1024
MUSE_VOCAB_SIZE = 202_048
"""The vocab_size that vLLM assumes for a config from transformers, which has none. It is that of Muse Glimmer."""

BlockSize = Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE), f.WHOLE_FLOATS]
# DeepSpec allows the id -1, which means the embeddings.
OutputIds = Annotated[
    list[Annotated[int, Field(ge=-1, le=f.MAX_SIZE), f.WHOLE_FLOATS]], Field(max_length=f.MAX_AUX_STATES)
]


class BlockKeys(ConfigModel):
    """The keys that a config may have either at its top level or in `dflash_config`."""

    block_size: BlockSize | None = optional("The number of rows in a block during training, including the anchor.")
    mask_token_id: f.Count | None = optional("The token whose embedding fills the rows of the block after the anchor.")
    sample_from_anchor: bool | None = optional(
        "Whether each row predicts the next token, so that a block drafts block_size tokens. If false, each mask row "
        "predicts the token at its own position, and a block drafts one token fewer. Defaults to true for DSpark and "
        "DeepSpec, and otherwise to false."
    )
    markov_rank: f.Count | None = optional("The size of the Markov head's token embeddings. 0 means no Markov head.")
    markov_head_type: Literal["vanilla", "gated", "rnn"] | None = optional(
        "The kind of Markov head. vLLM supports only vanilla, which is the default."
    )
    enable_confidence_head: bool | None = optional(
        "Whether the draft has a confidence head, which estimates how likely each draft token is to be accepted."
    )
    confidence_head_with_markov: bool | None = optional(
        "Whether the confidence head also reads the Markov embedding of the previous token."
    )


class StandardKeys(BlockKeys):
    """The keys that only a standard config has, either at its top level or in `dflash_config`."""

    target_layer_ids: OutputIds | None = optional(
        "The target layers whose hidden states the draft reads. Id i means the output of layer i, counting from 0."
    )
    num_target_layers: f.Size | None = optional("The number of layers in the target.")
    mask_token: str | None = optional("The text of the mask token. SGLang looks it up if there is no mask_token_id.")


class BlockOptions(StandardKeys):
    """The `dflash_config` object, in which SpecForge keeps the settings of both DFlash and DSpark."""

    layer_ids: f.LayerIds | None = optional("The taps. Only vLLM reads this key, and only if there is no other list.")
    causal: bool | None = optional("The same setting as the top-level is_causal. Only vLLM reads it.")
    causal_head: bool | None = optional("JetSpec's name for is_causal. No engine reads it.")
    use_swa: bool | None = optional("Whether every layer has a sliding window, if layer_types has no sliding layer.")
    swa_window_size: f.Size | None = optional("The size of the sliding window. It overrides sliding_window.")
    backbone_rotary_base: f.RopeBase | None = optional("MiMo's name for rope_theta. No engine reads it.")
    projector_type: str | None = optional("The kind of head after the layers. SpecForge writes dspark for DSpark.")
    attention_mode: str | None = optional("gqa or mha. SpecForge checks it against the numbers of heads.")
    confidence_head_alpha: f.NonNegative | None = optional(
        "The weight of the confidence loss. Above 0, SpecForge enables the confidence head by default."
    )


class BlockFields(BlockKeys, DraftFields):
    """The fields that are at the top level of both a standard config and a speculators config."""

    aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The taps, as speculators lists them. The engines read this key only in a speculators config."
    )
    sliding_window_non_causal: bool | None = optional(
        "Whether the sliding-window layers were trained to attend to the whole block in both directions.", False
    )


class BlockLayerConfig(LayerConfig):
    """The fields that describe the draft's decoder layers."""

    is_causal: bool | None = optional(
        "Whether a row attends only to itself and to earlier rows, in every layer. If it is not set, only the "
        "sliding-window layers are causal."
    )
    is_neox_style: bool | None = optional(
        "If true, RoPE pairs channel i with channel i + head_dim / 2. If false, it pairs adjacent channels.", True
    )
    rope_is_neox_style: bool | None = optional("Another name for is_neox_style. Only SGLang reads it.")


class BlockConfig(StandardKeys, BlockFields, DraftConfig, BlockLayerConfig):
    """The config.json of a DFlash or DSpark draft, as SpecForge and DeepSpec write it."""

    architectures: f.Names = required(
        "The name of the model class, as a list. Both engines accept DFlashDraftModel and Qwen3DSparkModel."
    )
    model_type: str = required("The name that selects the config class in transformers. The trainers write qwen3.")
    dflash_config: BlockOptions | None = optional("The block's settings, as SpecForge writes them.")
    eagle_aux_hidden_state_layer_ids: f.LayerIds | None = optional(
        "The taps. Only vLLM reads this key, and prefers it to every other list."
    )
    dspark_target_layer_ids: OutputIds | None = optional("Another name for target_layer_ids.")
    dspark_noise_token_id: f.Count | None = optional("Another name for mask_token_id.")
    dspark_block_size: BlockSize | None = optional("Another name for block_size.")
    dspark_bonus_anchor: bool | None = optional("The opposite of sample_from_anchor. The engines do not apply it.")
    has_own_lm_head: bool | None = optional(
        "Whether the draft has its own lm_head. SGLang loads a DFlash draft's lm_head only if this is true.", False
    )


class TransformersConfig(BlockConfig):
    """The config.json of a MuseGlimmerAssistantModel, which has no vocab_size."""

    vocab_size: f.Size = optional(description_of(LayerConfig, "vocab_size"), MUSE_VOCAB_SIZE)


TOP_LEVEL_KEYS = (*BlockFields.model_fields, "architectures", "dtype", "torch_dtype")
"""The keys that a speculators config has at its top level, instead of in transformer_layer_config."""


class BlockSpeculatorsSettings(SpeculatorsSettings):
    """The `speculators_config` object."""

    algorithm: str = optional(description_of(SpeculatorsSettings, "algorithm"), "dflash")


class SpeculatorsBlockConfig(BlockFields):
    """The config.json of a DFlash or DSpark draft in the speculators format."""

    architectures: f.Names = optional(
        "The name of the model class, as a list. vLLM ignores it, and SGLang needs DSparkDraftModel.",
        ["DFlashSpeculator"],
    )
    speculators_model_type: Literal["dflash", "dspark"] = required("The drafting algorithm.")
    speculators_version: str | None = optional("The release of speculators that wrote the file.")
    speculators_config: BlockSpeculatorsSettings = required("The proposal methods and the target model.")
    transformer_layer_config: BlockLayerConfig = required("The sizes and settings of the draft's decoder layers.")
    draft_vocab_size: f.Size | None = optional(
        "The number of tokens that the draft can propose. Null means vocab_size.", 32000
    )
    dtype: f.Dtype | None = optional(description_of(LayerConfig, "dtype"))
    torch_dtype: f.Dtype | None = optional(description_of(LayerConfig, "torch_dtype"))

    def flattened(self) -> BlockConfig:
        """Return the same settings as a standard config."""
        values: dict[str, Any] = {"model_type": "qwen3"} | self.transformer_layer_config.model_dump(exclude_unset=True)
        values |= self.model_dump(include=set(TOP_LEVEL_KEYS), exclude_unset=True, exclude_none=True)
        values |= {"architectures": self.architectures, "draft_vocab_size": self.draft_vocab_size}
        return BlockConfig.model_validate(values)


def standard_config(parsed: ParsedConfig) -> BlockConfig:
    """Return `parsed.flat` with its own type. Call this only for a DFlash or DSpark draft."""
    assert isinstance(parsed.flat, BlockConfig)
    return parsed.flat


def block_options(config: BlockConfig) -> BlockOptions:
    return config.dflash_config or BlockOptions()
