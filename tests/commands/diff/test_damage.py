"""`diff` finds the tensors that a conversion has damaged, and passes a correct conversion."""

import pytest
import torch

from eagle3_spec import UsageError, compare_checkpoints, fix_checkpoint
from testkit.drafts import DOWN, GATE, KEPT, OUT, UP, Draft, K, Q, V, found
from testkit.ggufs import converted, write_gguf

HEAD = "lm_head.weight"
NORM = "midlayer.input_layernorm.weight"
HIDDEN_NORM = "midlayer.hidden_norm.weight"


def swap(draft, first, second):
    first_tensor = draft.tensors[first]
    return draft.put(first, draft.tensors[second]).put(second, first_tensor)


def transposed(tensor):
    return tensor.T.contiguous()


# Each case has a function that damages a draft, and the rule that must report it.
DAMAGE = {
    "transposed square": (lambda d: d.change(OUT, transposed), "diff-tensor-reordered"),
    "transposed": (lambda d: d.change(DOWN, transposed), "diff-tensor-reordered"),
    "rows permuted for RoPE": (
        lambda d: d.change(Q, lambda t: t.view(4, 2, 8, 128).transpose(1, 2).reshape(64, 128)),
        "diff-tensor-reordered",
    ),
    "two rows exchanged": (lambda d: d.change(V, lambda t: t[[1, 0, *range(2, 32)]]), "diff-tensor-reordered"),
    "blocks of fc": (lambda d: d.change("fc.weight", lambda t: t.roll(64, 1)), "diff-tensor-reordered"),
    "shuffled head": (lambda d: d.change(HEAD, lambda t: t.flip(0)), "diff-tensor-reordered"),
    "permuted norm": (lambda d: d.change(NORM, lambda t: t.flip(0)), "diff-tensor-reordered"),
    "gate and up": (lambda d: swap(d, GATE, UP), "diff-tensors-swapped"),
    "k and v": (lambda d: swap(d, K, V), "diff-tensors-swapped"),
    "two norms": (lambda d: swap(d, NORM, HIDDEN_NORM), "diff-tensors-swapped"),
    "copied": (lambda d: d.put(V, d.tensors[K].clone()), "diff-tensors-swapped"),
    "zeroed": (lambda d: d.change(UP, torch.zeros_like), "diff-tensor-zeroed"),
    "zeroed norm": (lambda d: d.change(NORM, torch.zeros_like), "diff-tensor-zeroed"),
    "a few rows zeroed": (lambda d: d.poke(Q, slice(4), 0), "diff-new-error"),
    "missing": (lambda d: d.drop(Q), "diff-tensor-lost"),
    "missing head": (lambda d: d.drop(HEAD), "diff-tensor-lost"),
    "norm reset": (lambda d: d.change(NORM, torch.ones_like), "diff-tensor-replaced"),
    "negated": (lambda d: d.change(DOWN, torch.neg), "diff-tensor-replaced"),
    "initialised again": (lambda d: d.put(DOWN, d.tensors[GATE].T.flip(0).contiguous() * 0.82), "diff-tensor-replaced"),
}


@pytest.mark.parametrize("name", DAMAGE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_kind_of_damage_gives_exactly_one_error(draft, later, cli, name, dtype):
    damage, rule = DAMAGE[name]
    result = compare_checkpoints(draft.save(), damage(later).cast(dtype).save())
    assert (found(result, "error"), result.ok, cli("diff", draft.folder, later.folder)[0]) == ([rule], False, 1)


@pytest.mark.parametrize(
    "name", ["transposed square", "rows permuted for RoPE", "shuffled head", "gate and up", "zeroed", "missing"]
)
def test_damage_is_found_in_a_quantised_copy(draft, later, tmp_path, name):
    result = compare_checkpoints(draft.save(), write_gguf(tmp_path / "draft.gguf", converted(DAMAGE[name][0](later))))
    assert len(found(result, "error")) == 1


def test_a_lost_optional_tensor_is_an_error_although_the_config_fits(draft, later):
    result = compare_checkpoints(draft.set(fc_norm=True).fc_norms().save(), later.save())
    assert found(result, "error") == ["diff-tensor-lost"]


def with_moved_tokens(draft):
    """Drop the first token and add another, with the rows of lm_head moved to match."""
    head = torch.cat([draft.tensors[HEAD][1:], draft.tensors[HEAD][:1] / 2])
    return draft.keep(torch.cat([KEPT[1:], torch.tensor([255])])).put(HEAD, head)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.cast(torch.float16),
        lambda d: d.fp8_layer(),
        lambda d: d.integers(),
        lambda d: d.nvfp4(),
        lambda d: (
            d.as_bin()
            .replace("midlayer", "layers.0")
            .fuse("layers.0.mlp.gate_up_proj.weight", *(name.replace("midlayer", "layers.0") for name in (GATE, UP)))
        ),
        lambda d: d.trained(),
        lambda d: d.trained(but=[name for name in d.tensors if name != "fc.weight"]),
        with_moved_tokens,
    ],
)
def test_a_correct_conversion_or_fine_tune_has_no_warnings(draft, later, change):
    assert compare_checkpoints(draft.save(), change(later).save(), fail_on="warning").ok


def test_a_correct_gguf_conversion_passes(draft, tmp_path):
    assert compare_checkpoints(
        draft.ids([1, 5, 8], [2, 6, 9]).save(), write_gguf(tmp_path / "d.gguf", converted(draft))
    ).ok


def test_blocks_of_fc_may_move_with_the_order_of_the_taps(draft, tmp_path):
    fix_checkpoint(draft.ids().set(aux_hidden_states_layer_ids=[8, 5, 1]).save(), tmp_path / "out", reorder_fc=True)
    assert found(compare_checkpoints(draft.folder, tmp_path / "out"), "error") == []


def test_a_dropped_embedding_table_is_a_warning(draft, later):
    result = compare_checkpoints(draft.embedding().save(), later.save())
    assert (found(result, "warning"), result.ok) == (["diff-tensor-lost"], True)


@pytest.mark.parametrize("setting", [{"rope_theta": 5e5}, {"max_position_embeddings": 4096}, {"norm_output": True}])
@pytest.mark.parametrize("change", [lambda d: d, Draft.trained])
def test_fail_on_warning_covers_a_changed_setting(draft, later, cli, setting, change):
    pair = draft.save(), change(later).set(**setting).save()
    assert (cli("diff", *pair)[0], cli("diff", *pair, "--fail-on=warning")[0]) == (0, 1)


def test_an_invalid_fail_on_is_rejected(draft):
    with pytest.raises(UsageError, match="fail_on"):
        compare_checkpoints(draft.save(), draft.folder, fail_on="note")


def test_damage_is_found_when_every_other_tensor_has_changed_too(draft, later):
    report = compare_checkpoints(draft.save(), later.trained().change(OUT, transposed).save())
    assert (found(report), report.ok) == (["diff-tensor-reordered"], False)
    report = compare_checkpoints(draft.folder, later.change(OUT, lambda t: transposed(t).flip(0)).save())
    assert found(report, "warning") == ["diff-tensor-replaced"]
