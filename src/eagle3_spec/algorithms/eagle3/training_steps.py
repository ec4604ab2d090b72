"""The commands that start TorchSpec, which `init` supports only for EAGLE-3."""

from collections.abc import Iterator

from eagle3_spec.algorithms.eagle3.spec import as_eagle3
from eagle3_spec.algorithms.training import RUN_FOLDER, TRAINING_DATA, NewDraft, Step, TrainingSteps
from eagle3_spec.algorithms.training_steps import RUN_SETTINGS, target_options_of
from eagle3_spec.spec.draft import DraftSpec, shifted
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.wording import shell_join


def torchspec_steps(draft: NewDraft) -> TrainingSteps:
    # With its vllm engine, TorchSpec adds one to each id for every target. With SGLang, that depends on the target.
    layer_ids = ",".join(map(str, shifted(draft.spec.taps or (), -1)))
    target_options, advice = target_options_of(draft)
    train = ["python", "-m", "torchspec.train_entry", "--config", RUN_SETTINGS]
    train += [f"model.target_model_path={draft.target_name}", f"model.draft_model_config={draft.config_path}"]
    train += ["inference.inference_engine_type=vllm", f"inference.aux_hidden_states_layers=[{layer_ids}]"]
    train += [*target_options, f"dataset.train_data_path={TRAINING_DATA}", f"output_dir={RUN_FOLDER}"]
    train_text = (
        "Capture the hidden states and train, which TorchSpec does in one run. It does not read the taps from the "
        f"config, so this command passes them, each lowered by one. For {RUN_SETTINGS}, copy the file for your "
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
