"""The commands that capture the hidden states and start each EAGLE-3 trainer."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from eagle3_spec.algorithms.eagle3.spec import as_eagle3
from eagle3_spec.algorithms.training import RUN_FOLDER, TRAINING_DATA, VOCABULARY_MAP, NewDraft, Step, TrainingSteps
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.spec.draft import DraftSpec, shifted
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD
from eagle3_spec.wording import flag, shell_join

_HIDDEN_STATES = "hidden-states"
_RUN_SETTINGS = "run.yaml"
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


def _trust_flag(draft: NewDraft, word: str = "--trust-remote-code") -> list[str]:
    return [word] if draft.target.spec.remote_code else []


def _target_options(draft: NewDraft) -> tuple[list[str], str]:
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
    capture += ["--tp-size", str(draft.gpus), *_trust_flag(draft)]
    capture_text = (
        "Capture the hidden states with the script in SpecForge's repository, which reads the taps from the config. "
        "Replace TEMPLATE with SpecForge's name for the target's chat template."
    )
    # SpecForge validates run.yaml before it applies the command's options, so these two paths must be in that file.
    settings = {"model": {"target_model_path": draft.target_name}, "data": {"hidden_states_path": _HIDDEN_STATES}}
    write_settings = f"test -e {_RUN_SETTINGS} || {shell_join(['echo', json.dumps(settings)])} > {_RUN_SETTINGS}"
    target_options, advice = _target_options(draft)
    train = ["specforge", "train", "-c", _RUN_SETTINGS, f"model.draft_model_config={draft.config_path}"]
    train += [f"model.vocab_mapping_path={VOCABULARY_MAP}.pt"] if draft.spec.has_reduced_vocab else []
    train += [*target_options, f"output_dir={RUN_FOLDER}"]
    train_text = (
        f"Train. Your own settings, such as the learning rate, belong in {_RUN_SETTINGS}. Do not set "
        f"model.aux_hidden_state_layer_ids, because it overrides the taps, and do not edit the config later.{advice}"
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
    if draft.spec.has_reduced_vocab:
        train += flag("--draft-vocab-size", draft.spec.draft_vocab_size)
        train += ["--d2t-path", f"{VOCABULARY_MAP}.d2t.npy", "--t2d-path", f"{VOCABULARY_MAP}.t2d.npy"]
    commands.append(shell_join([*train, *_trust_flag(draft)]))
    steps = [
        Step(capture_text, list(map(shell_join, (serve, prepare, capture)))),
        Step("Train. The config decides the draft's layers and norms, so do not pass flags for those.", commands),
    ]
    return TrainingSteps([*_vocabulary_steps(draft), *steps], RUN_FOLDER, f"{RUN_FOLDER}/checkpoint_best")


def torchspec_steps(draft: NewDraft) -> TrainingSteps:
    # With its vllm engine, TorchSpec adds one to each id for every target. With SGLang, that depends on the target.
    layer_ids = ",".join(map(str, shifted(draft.spec.taps or (), -1)))
    target_options, advice = _target_options(draft)
    train = ["python", "-m", "torchspec.train_entry", "--config", _RUN_SETTINGS]
    train += [f"model.target_model_path={draft.target_name}", f"model.draft_model_config={draft.config_path}"]
    train += ["inference.inference_engine_type=vllm", f"inference.aux_hidden_states_layers=[{layer_ids}]"]
    train += [*target_options, f"dataset.train_data_path={TRAINING_DATA}", f"output_dir={RUN_FOLDER}"]
    train_text = (
        "Capture the hidden states and train, which TorchSpec does in one run. It does not read the taps from the "
        f"config, so this command passes them, each lowered by one. For {_RUN_SETTINGS}, copy the file for your "
        f"cluster from configs/ in TorchSpec's repository.{advice}"
    )
    convert = ["python", "tools/convert_to_hf.py", "--input-dir", f"{RUN_FOLDER}/checkpoints/ITERATION"]
    convert += ["--config", draft.config_path, "--output-dir", "converted"]
    convert_text = (
        "Convert a checkpoint. Replace ITERATION with the name of its folder, such as iter_0005000. Do not add --vllm, "
        "which shifts the layer ids of an MLA draft."
    )
    steps = [Step(train_text, [shell_join(train)]), Step(convert_text, [shell_join(convert)])]
    # TorchSpec does not train the embedding table, and some versions of its converter write a random one.
    return TrainingSteps(steps, "converted", "converted", fix_flags=["--drop-embedding"])


def torchspec_cautions(spec: DraftSpec) -> Iterator[str]:
    if spec.has_reduced_vocab:
        yield (
            "At commit 6f21829, TorchSpec's converter drops the vocabulary map of a draft that was trained with a "
            "reduced vocabulary. Its own recipes train with the full vocabulary, as init does by default."
        )
    old_version = "At commit 6f21829 (April 2026), TorchSpec"
    if spec.rope.theta != DEFAULT_THETA:
        yield (
            f"{old_version} trains with the RoPE base 10000 instead of rope_theta if an MLA draft has YaRN, if a draft "
            "has linear scaling, or if transformers 5 is installed. Use a later version, or add --set "
            "rope_theta=10000. After training, `eagle3-spec probe --diagnose` finds the base that was used."
        )
    if as_eagle3(spec).norm_output:
        yield f"{old_version} ignores norm_output. Use a later version."
