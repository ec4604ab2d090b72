"""The probe on a tiny local target, against plain loops written here."""

import gzip
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, InvalidCheckpointError, ProbeReport, UsageError
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.probe import live, score, tables
from eagle3_spec.commands.probe.estimates import gain, paired, pooled
from eagle3_spec.commands.probe.prompts import Question, read_prompts
from eagle3_spec.commands.probe.score import Tally
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache
from testkit.drafts import IDS, Q
from testkit.tiny_target import PROMPT_LENGTH, TAPS, changed, probe, write_sequences


def draft_and_verify(model, draft, tokens, steps):
    """One round as a server runs it. The last of `tokens` has just been sampled. Returns the tokens gained."""
    embed, cache = model.model.embed_tokens, Cache()
    states = model(tokens[None, :-1], output_hidden_states=True).hidden_states
    hidden, fed, drafted = draft.fuse(torch.cat([states[tap] for tap in TAPS], -1)), tokens[1:], []
    for _ in range(steps):
        normed, carried = draft.step(embed(fed)[None], hidden, cache)
        fed, hidden = draft.target_ids(draft.logits(normed[0, -1:]).argmax(-1)), carried[:, -1:]
        drafted.append(int(fed))
    choices = model(torch.cat([tokens, torch.tensor(drafted)])[None]).logits[0, len(tokens) - 1 :].argmax(-1).tolist()
    return 1 + next((index for index, token in enumerate(drafted) if token != choices[index]), steps)


def serve(model, draft, row, steps):
    """The tokens gained in each round. The text shows the target's choices only up to one token past its end."""
    length = PROMPT_LENGTH + 1
    while length < len(row):
        gained = min(draft_and_verify(model, draft, row[:length], steps), len(row) - length + 2)
        length += gained
        yield gained


@pytest.mark.parametrize("settings", [{}, {"norm_output": True}, {"use_sliding_window": True, "sliding_window": 3}])
def test_accept_length_equals_a_plain_draft_and_verify_loop(tiny, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(score, "_ROWS_AT_ONCE", 4)
    folder, sequences = changed(tiny, tmp_path, **settings), tiny.sequences[:6]
    draft = load_draft(folder)
    report = probe(tiny, folder, prompts=write_sequences(tmp_path / "six.jsonl", sequences))
    for steps, step in enumerate(report.steps, 1):
        gained = [number for row in sequences for number in serve(tiny.model, draft, row, steps)]
        assert step.accept_length == pytest.approx(sum(gained) / len(gained))
    assert set(gained) == {1, 2, 3, 4}
    assert (report.rounds, report.accepted) == (len(gained), sum(gained) - len(gained))
    assert report.accept_length == report.steps[-1].accept_length
    known = torch.isin(sequences[:, PROMPT_LENGTH:], torch.arange(200) + draft.d2t)
    assert report.coverage == pytest.approx(float(known.float().mean()))


def test_step_one_follows_its_definitions(tiny):
    output, draft = tiny.model(tiny.sequences, output_hidden_states=True), load_draft(tiny.draft)
    aux = torch.cat([output.hidden_states[tap] for tap in TAPS], -1)
    logits, _ = draft(tiny.model.model.embed_tokens(tiny.sequences[:, 1:]), aux[:, :-1])
    q = torch.zeros(24, 21, 256).index_copy(-1, torch.arange(200) + draft.d2t, logits.softmax(-1))[
        :, PROMPT_LENGTH - 1 :
    ]
    p = output.logits[:, PROMPT_LENGTH:].softmax(-1)
    first, second, third = probe(tiny).steps
    assert (first.rows, second.rows, third.rows) == (24 * 16, 24 * 15, 24 * 14)
    assert first.top1 == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    assert first.overlap == pytest.approx(float(torch.minimum(p, q).sum(-1).mean()), abs=1e-5)
    assert first.overlap_interval[0] < first.overlap < first.overlap_interval[1]


def test_intervals_are_students_over_sequences():
    # For 1, 2, 3, 4, 5 the standard error is √0.5, and t is 2.776.
    assert pooled([Tally(10, 10 * n) for n in range(1, 6)]).interval() == pytest.approx((1.037, 4.963), abs=1e-3)
    assert pooled([Tally(10, 5)]).interval() is None
    assert paired(range(1, 6)).interval() == pytest.approx((1.037, 4.963), abs=1e-3)


def test_a_gain_is_paired_by_sequence():
    old = [Tally(2, n) for n in range(9)]
    assert gain([Tally(2, n + 0.2) for n in range(9)], old).interval() == pytest.approx((0.1, 0.1))
    # Longer rounds are fewer: 12 tokens in 6 rounds and in 4, against 12 and 6.
    assert gain([Tally(6, 12), Tally(4, 12)], [Tally(12, 12), Tally(6, 12)]).mean == pytest.approx(24 / 10 - 24 / 18)


def test_batched_answers_equal_those_given_one_by_one(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "ANSWER_TOKENS", 12)
    (tmp_path / "prompts.txt").write_text("Hi\nA much longer question?\nThe third\n")
    together = probe(tiny, prompts=tmp_path / "prompts.txt")
    monkeypatch.setattr(live, "_BATCH", 1)
    assert together.steps[0].rows == 36
    assert not any("approximate" in note for note in together.notes)
    assert probe(tiny, prompts=tmp_path / "prompts.txt") == together


def test_built_in_prompts_progress_and_formats(tiny, cli, monkeypatch):
    monkeypatch.setattr(live, "ANSWER_TOKENS", 6)
    calls = []
    assert probe(tiny, prompts=None, progress=lambda *call: calls.append(call)).sequences == 48
    assert ("Probing", 48, 48) in calls
    command = ("probe", tiny.draft, "--target", tiny.target, "--prompts", tiny.prompts, "--device=cpu")
    assert ProbeReport.model_validate_json(cli(*command, "--format=json")[1]) == probe(tiny)
    assert all("Fit by layer" in cli(*command, "--diagnose", "--format", form)[1] for form in ("text", "markdown"))


def test_a_valid_map_to_the_wrong_tokens_fails_the_gate(tiny, tmp_path, cli):
    folder = changed(tiny, tmp_path)
    tensors = load_file(tiny.draft / "model.safetensors")
    save_file(tensors | {"d2t": torch.full((200,), 56)}, folder / "model.safetensors")
    flags = ("--target", tiny.target, "--prompts", tiny.prompts, "--min-accept-length=1.2", "--device=cpu")
    assert [cli("probe", draft, *flags)[0] for draft in (tiny.draft, folder)] == [0, 1]
    assert not probe(tiny, folder, diagnose=True).diagnosis.conclusive


def test_the_last_tap_is_the_state_before_the_final_norm(tiny):
    target = live.LiveTarget(open_target(tiny.target), torch.device("cpu"), False, torch.float32, False)
    (trace,) = target.traces(read_prompts(tiny.prompts, 256)[:1], (6,), torch.arange(256), lambda *_: None)
    after = tiny.model(tiny.sequences[:1], output_hidden_states=True).hidden_states[-1][0]
    torch.testing.assert_close(tiny.model.model.norm(trace.states[0]), after)
    assert not torch.allclose(trace.states[0], after)


def capture(tiny, folder, form):
    folder.mkdir()
    for index, tokens in enumerate(tiny.sequences):
        last = []
        with tiny.model.model.norm.register_forward_pre_hook(lambda _, given, last=last: last.append(given[0][0])):
            states = tiny.model(tokens[None], output_hidden_states=True).hidden_states
        aux = [states[tap][0] for tap in TAPS]
        if form.startswith("vllm"):
            layers = torch.stack(aux + (last if form == "vllm" else []), 1)
            save_file({"token_ids": tokens.clone(), "hidden_states": layers}, folder / f"hs_{index}.safetensors")
            continue
        sample = {"input_ids": tokens, "loss_mask": (torch.arange(22) >= PROMPT_LENGTH).long()}
        torch.save(
            sample | {"aux_hidden_state": torch.cat(aux, -1)[None], "hidden_state": states[-1]},
            path := folder / f"{index}.ckpt",
        )
        if form == "gzip":
            path.with_suffix(".ckpt.gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    return folder


def figures(report):
    return pytest.approx(
        [report.accept_length, *(x for step in report.steps for x in (step.rows, step.top1, step.overlap))], abs=1e-4
    )


@pytest.mark.parametrize("form", ["specforge", "gzip", "vllm"])
def test_captured_states_give_the_live_figures_without_transformers(tiny, tmp_path, monkeypatch, form):
    whole = tmp_path / "whole.jsonl"  # vLLM's files have no mask, so every row counts
    whole.write_text(tiny.prompts.read_text().replace(f'"prompt_length": {PROMPT_LENGTH}', '"prompt_length": 1'))
    expected, folder = (
        probe(tiny, prompts=whole if form == "vllm" else tiny.prompts),
        capture(tiny, tmp_path / "states", form),
    )
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 10_000)
    assert figures(probe(tiny, hidden_states=folder)).expected == figures(expected)
    with pytest.raises(CannotCheckError, match="needs transformers"):
        probe(tiny)


def test_captured_states_say_which_figures_they_allow(tiny, tmp_path):
    folder = capture(tiny, tmp_path / "states", "vllm without the last layer")
    report = probe(tiny, hidden_states=folder)
    assert (report.steps[0].overlap, report.steps[0].rows) == (None, 24 * 20)
    assert any("no overlap" in note for note in report.notes)
    with pytest.raises(CannotCheckError, match="ranks by overlap"):
        probe(tiny, hidden_states=folder, diagnose=True)
    with pytest.raises(CannotCheckError, match="embedding table"):
        probe(tiny, hidden_states=folder, target=tiny.target / "config.json")


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"other": torch.ones(1)}, "not a file of captured states"),
        ({"token_ids": torch.tensor([1, 999]), "hidden_states": torch.ones(2, 3, 64)}, "does not have"),
        (
            {"token_ids": torch.tensor([1, 2]), "hidden_states": torch.ones(2, 2, 64)},
            "should hold 3 states of width 64",
        ),
    ],
)
def test_a_bad_capture_is_named(tiny, tmp_path, tensors, words):
    save_file(tensors, tmp_path / "hs_0.safetensors")
    with pytest.raises(UsageError, match=words):
        probe(tiny, hidden_states=tmp_path)


def test_the_targets_own_code_is_never_run_unasked(tiny, tmp_path):
    target = shutil.copytree(tiny.target, tmp_path / "target")
    config = json.loads((target / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config"},
    }
    (target / "config.json").write_text(json.dumps(config))
    (target / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(CannotCheckError, match="--trust-remote-code"):
        probe(tiny, target=target)
    assert not (tmp_path / "ran").exists()


def test_a_target_without_a_tokenizer_needs_token_ids(tiny, tmp_path):
    target = shutil.copytree(tiny.target, tmp_path / "target", ignore=shutil.ignore_patterns("tokenizer*"))
    assert probe(tiny, target=target).ok
    with pytest.raises(CannotCheckError, match="no tokenizer files"):
        probe(tiny, target=target, prompts=None)


def test_the_context_limits_each_prompt_on_its_own(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "ANSWER_TOKENS", 10)
    target = shutil.copytree(tiny.target, tmp_path / "target")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 20}))
    (tmp_path / "prompts.txt").write_text(f"a\n{'b' * 15}\nc")
    assert probe(tiny, target=target, prompts=tmp_path / "prompts.txt").steps[0].rows == 10 + 2 + 10
    with pytest.raises(UsageError, match="22 tokens"):
        probe(tiny, target=target)


def test_captured_states_never_vouch_for_the_taps(tiny, tmp_path):
    diagnosis = probe(tiny, hidden_states=capture(tiny, tmp_path / "states", "specforge"), diagnose=True).diagnosis
    assert (diagnosis.conclusive, diagnosis.mends, diagnosis.by_layer) == (False, [], [])


def test_a_broken_draft_is_not_probed(tiny, draft):
    with pytest.raises(InvalidCheckpointError, match="tensor-missing"):
        probe(tiny, draft.set(eagle_config={IDS: [0, 2, 4]}).drop(Q).save())


def test_a_draft_without_a_head_borrows_the_targets(tiny, draft):
    files = draft.ids([0, 2, 4]).full_vocab().put("lm_head.weight", tiny.model.lm_head.weight.clone())
    own = probe(tiny, files.save())
    assert probe(tiny, files.drop("lm_head.weight").save()).steps == own.steps


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"min_accept_length": 9}, {"min_accept_length": float("nan")}, {"dtype": "int8"}]
)
def test_a_wrong_argument_raises(tiny, options):
    with pytest.raises(UsageError):
        probe(tiny, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files_as_people_save_them(tmp_path, encoding):
    chat = [{"role": "user", "content": "Ça va?"}]
    lines = [{"prompt": "Ça va?"}, {"messages": [*chat, {"role": "assistant", "content": "Oui"}]}]
    (tmp_path / "a.txt").write_bytes("Ça va?\r\n\r\nÇa va? \r\n".encode(encoding))
    (tmp_path / "b").write_bytes("\n".join(map(json.dumps, lines)).encode(encoding))
    (tmp_path / "c.json").write_bytes(json.dumps([lines[1], "Ça va?"], indent=2).encode(encoding))
    assert (
        read_prompts(tmp_path / "c.json", 9)
        == read_prompts(tmp_path / "a.txt", 9)
        == read_prompts(tmp_path / "b", 9)
        == [Question(chat)] * 2
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{", "not JSON"),
        ('{"text": "a"}', "no prompt"),
        ('{"token_ids": [1, 9], "prompt_length": 1}', "0 to 8"),
        ('{"token_ids": [1, 2]}', "prompt_length"),
    ],
)
def test_a_bad_prompt_is_named_with_its_line(tmp_path, line, words):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}')
    with pytest.raises(UsageError, match=f"line 3: .*{words}"):
        read_prompts(tmp_path / "p.jsonl", 9)


def test_fp8_captures_are_read_with_their_scales(tiny, tmp_path):
    folder = capture(tiny, tmp_path / "states", "vllm")
    expected = probe(tiny, hidden_states=folder).steps[0].overlap
    for path in folder.iterdir():
        tensors = load_file(path)
        scales = tensors["hidden_states"].abs().amax((1, 2), keepdim=True) / 448
        tensors["hidden_states"] = (tensors["hidden_states"] / scales).to(torch.float8_e4m3fn)
        save_file(tensors | {"hidden_states_scales": scales}, path)
    assert probe(tiny, hidden_states=folder).steps[0].overlap == pytest.approx(expected, abs=0.03)
    save_file(tensors, path)
    with pytest.raises(UsageError, match="no scale"):
        probe(tiny, hidden_states=folder)


def test_a_target_whose_forward_has_no_logits_to_keep_gives_the_same_figures(tiny, monkeypatch):
    expected, whole = probe(tiny), type(tiny.model).forward

    def forward(self, input_ids, output_hidden_states, use_cache):
        return whole(self, input_ids, output_hidden_states=output_hidden_states, use_cache=use_cache)

    monkeypatch.setattr(type(tiny.model), "forward", forward)
    assert probe(tiny).accept_length == expected.accept_length


def test_a_target_with_several_streams_for_each_token_cannot_be_probed(tiny, monkeypatch):
    whole = type(tiny.model).forward

    def forward(self, *arguments, **options):
        output = whole(self, *arguments, **options)
        output.hidden_states = [state[:, :, None].expand(-1, -1, 4, -1) for state in output.hidden_states]
        return output

    monkeypatch.setattr(type(tiny.model), "forward", forward)
    with pytest.raises(CannotCheckError, match=r"has the shape \[4, "):
        probe(tiny)


def test_device_auto_leaves_room_for_the_draft(monkeypatch):
    monkeypatch.setattr("accelerate.utils.get_max_memory", lambda: {0: 80 * 2**30, 1: 80 * 2**30, "cpu": 2**30})
    placement = live._placement(torch.device("cuda"), 2**30)
    assert placement == {"device_map": "auto", "max_memory": {0: 74 * 2**30, 1: 80 * 2**30, "cpu": 2**30}}
