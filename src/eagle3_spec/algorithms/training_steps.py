"""The commands that capture the hidden states and start SpecForge or speculators, for any algorithm."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from eagle3_spec.algorithms.training import RUN_FOLDER, TRAINING_DATA, VOCABULARY_MAP, NewDraft, Step, TrainingSteps
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import flag, shell_join

_HIDDEN_STATES = "hidden-states"
RUN_SETTINGS = "run.yaml"
# The option in which SpecForge and TorchSpec take the name of each of the target's tensors, and its default.
_TENSOR_OPTIONS = {
    EMBEDDING: ("model.embedding_key", "model.embed_tokens.weight"),
    HEAD: ("model.lm_head_key", "lm_head.weight"),
}


def _vocabulary_steps(draft: NewDraft) -> Iterator[Step]:
    if draft.spec.has_reduced_vocab:
        words = ["eagle3-spec", "vocab", draft.config_path, "--target", draft.target_name, "--text", TRAINING_DATA]
        text = f"Choose the draft's tokens. This writes {VOCABULARY_MAP}.pt, and the same map as two .npy files."
        yield Step(text, [shell_join([*words, "--output", f"{VOCABULARY_MAP}.pt"])])


def _other_algorithm(draft: NewDraft) -> str | None:
    """Return the draft's algorithm, or None for EAGLE-3, which is the default of both trainers."""
    name = draft.spec.algorithm.name
    return None if name == "eagle3" else name


def _trust_flag(draft: NewDraft, word: str = "--trust-remote-code") -> list[str]:
    return [word] if draft.target.spec.remote_code else []


def target_options_of(draft: NewDraft) -> tuple[list[str], str]:
    """Return the options that say how to load the target, and a sentence about any that cannot be determined."""
    target = draft.target
    names: dict[str, str] = {}
    with suppress(CannotCheckError):  # the config is still useful if the Hub does not send the target's headers
        names = {name: tensor.name for name in _TENSOR_OPTIONS if (tensor := target.shared_tensor(name))}
    advice = ""
    if len(names) < len(_TENSOR_OPTIONS):
        if target.spec.reads_images or target.spec.text_type != target.spec.model_type:
            advice = " Add model.embedding_key and model.lm_head_key, with the names of those tensors in the target."
        elif target.spec.tied:
            names[HEAD] = _TENSOR_OPTIONS[EMBEDDING][1]
    options = [
        f"{key}={names[name]}" for name, (key, usual) in _TENSOR_OPTIONS.items() if names.get(name, usual) != usual
    ]
    return [*options, *_trust_flag(draft, "model.trust_remote_code=true")], advice


def specforge_steps(draft: NewDraft) -> TrainingSteps:
    capture = ["torchrun", f"--nproc_per_node={draft.gpus}", "scripts/prepare_hidden_states.py"]
    capture += ["--target-model-path", draft.target_name, "--draft-model-config", draft.config_path]
    capture += ["--data-path", TRAINING_DATA, "--chat-template", "TEMPLATE", "--output-path", _HIDDEN_STATES]
    capture += ["--tp-size", str(draft.gpus), *flag("--strategy", _other_algorithm(draft)), *_trust_flag(draft)]
    capture_text = (
        "Capture the hidden states with the script in SpecForge's repository, which reads the taps from the config. "
        "Replace TEMPLATE with SpecForge's name for the target's chat template."
    )
    # SpecForge validates run.yaml before it applies the command's options, so these settings must be in that file.
    settings = {"model": {"target_model_path": draft.target_name}, "data": {"hidden_states_path": _HIDDEN_STATES}}
    if strategy := _other_algorithm(draft):
        settings["training"] = {"strategy": strategy}
    write_settings = f"test -e {RUN_SETTINGS} || {shell_join(['echo', json.dumps(settings)])} > {RUN_SETTINGS}"
    target_options, advice = target_options_of(draft)
    train = ["specforge", "train", "-c", RUN_SETTINGS, f"model.draft_model_config={draft.config_path}"]
    train += [f"model.vocab_mapping_path={VOCABULARY_MAP}.pt"] if draft.spec.has_reduced_vocab else []
    train += [*target_options, f"output_dir={RUN_FOLDER}"]
    overriding = "model.mask_token_id or model.draft_block_size" if strategy else "model.aux_hidden_state_layer_ids"
    train_text = (
        f"Train. Your own settings, such as the learning rate, belong in {RUN_SETTINGS}. Do not set "
        f"{overriding}, because it overrides the config, and do not edit the config later.{advice}"
    )
    if draft.target.weight_files == ["model.safetensors"]:
        train_text += (
            " SpecForge 0.2.0 needs model.safetensors.index.json, which this target lacks. First save the target again "
            "with a smaller max_shard_size."
        )
    steps = [Step(capture_text, [shell_join(capture)]), Step(train_text, [write_settings, shell_join(train)])]
    return TrainingSteps(
        [*_vocabulary_steps(draft), *steps], RUN_FOLDER, RUN_FOLDER, flags=["--draft-config", draft.config_path]
    )


def speculators_steps(draft: NewDraft) -> TrainingSteps:
    serve = ["python", "scripts/launch_vllm.py", draft.target_name]
    serve += ["--target-layer-ids", *map(str, draft.spec.taps or ()), *_trust_flag(draft)]
    serve += ["--", "--tensor-parallel-size", str(draft.gpus)] if draft.gpus > 1 else []
    prepare = ["speculators", "prepare-data", "--model", draft.target_name, "--data", TRAINING_DATA]
    prepare += ["--render-endpoint", "http://localhost:8000", "--output", _HIDDEN_STATES, *_trust_flag(draft)]
    capture = ["speculators", "generate-offline-data", "--preprocessed-data", _HIDDEN_STATES]
    capture_text = (
        "Capture the hidden states. The first command, from the speculators repository, starts vLLM with these taps. "
        "Run the other two in a second terminal."
    )
    config = PurePath(draft.config_path)
    folder = config.parent if config.name == "config.json" else config.with_name(f"{config.stem}-draft")
    commands = []
    if config.name != "config.json":  # speculators takes a folder, and reads the config.json in it
        commands += [
            f"{shell_join(['mkdir', str(folder)])} && {shell_join(['cp', str(config), f'{folder}/config.json'])}"
        ]
    train = ["speculators", "train", "--from-pretrained", str(folder), "--verifier-name-or-path", draft.target_name]
    train += ["--data-path", _HIDDEN_STATES, "--on-missing", "raise", "--save-path", RUN_FOLDER]
    train += flag("--speculator-type", _other_algorithm(draft))
    if draft.spec.has_reduced_vocab:
        train += flag("--draft-vocab-size", draft.spec.draft_vocab_size)
        train += ["--d2t-path", f"{VOCABULARY_MAP}.d2t.npy", "--t2d-path", f"{VOCABULARY_MAP}.t2d.npy"]
    commands.append(shell_join([*train, *_trust_flag(draft)]))
    steps = [
        Step(capture_text, list(map(shell_join, (serve, prepare, capture)))),
        Step("Train. The config decides the draft's layers and norms, so do not pass flags for those.", commands),
    ]
    return TrainingSteps([*_vocabulary_steps(draft), *steps], RUN_FOLDER, f"{RUN_FOLDER}/checkpoint_best")
