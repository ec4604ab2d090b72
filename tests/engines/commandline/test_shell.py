"""`validate --command`: finding the server and its arguments in a pasted script, Compose file or Dockerfile."""

import json
import shlex
import shutil
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec import CannotCheckError, UsageError
from eagle3_spec.engines.read_command import read_command
from testkit.drafts import found, validate

JSON = '{"method": "eagle3", "model": "/d", "num_speculative_tokens": 3}'
WORDS = ["/t", "--speculative-config", JSON]
FLAG = f"--speculative-config '{JSON}'"
VLLM = f"vllm serve /t {FLAG}"
LIST = json.dumps(["vllm", "serve", *WORDS])
needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")


def passed_by_bash(script, folder):
    """Return the arguments that bash passes to `vllm serve`. `vllm` is a shell function, and PATH finds no programs."""
    function = 'PATH=/absent; vllm() { shift; printf \'%s\\0\' start "$@" >> "$HOME/arguments"; }\n'
    (output := folder / "arguments").write_text("")
    subprocess.run(
        [shutil.which("bash"), "-c", function + script], cwd=folder, env={"HOME": str(folder)}, capture_output=True
    )
    return output.read_text().split("\0")[1:-1]


@needs_bash
@pytest.mark.parametrize(
    "script",
    [
        *(
            f"vllm serve a{gap}--b c"
            for gap in (" \\\n  ", "\\\n", "\n  ", " \\ \n", "\\ \n", " \\\n\n", " \\ ", "\xa0")
        ),
        "vllm serve a \\\n  # --b \\\n  --c",
        "vllm serve a \\  # why\n  --c",
        "vllm serve a `# why` \\\n  --b `# and why` \\\n  --c # the end",
        "vllm serve a\\\n#--b",
        "vllm serve a \\ > log\n\\true",
        "vllm serve a > log --b c 2>&1 d",
        "vllm serve a 2>log --b \\\n --c >>log \\ \n--d",
        "true && vllm serve a &> log --b | true",
        "vllm serve a <<EOF --b\ntext\nEOF",
        "vllm serve a#b '' \"\" 'it'\\''s' \"\\\"\\$\\a\" $'\\x41\\n\\'é' a\\ b == x=y [a]",
        'vllm serve {"a":1,"b":2} {\\"a\\":1} \'{"a":1,"b":2}\' {a}',
        'A="x  y" B=b; vllm serve $A "$A" ${A}z $B/b$B.c \'$A\' \\$A "${B:-c}" ${B:?}',
        'A=; B=b; B+=c; export C=$B/"d e"; vllm serve $A "$A" $B "$C"',
        "A=old; A=new vllm serve $A",
        'A=(a "b c" # why\n --d); A+=(e); B=(); vllm serve "${A[@]}" ${A[@]} "${A[*]}" $A "${B[@]}"',
        'A=\'{"a": 1}\'; B="--c $A"; vllm serve "{\\"m\\": \\"$A\\"}" $B',
        'vllm serve "a\n  b\\\nc" --d=\\\n"e"',
        "if true; then A=1; vllm serve $A; fi",
        "f() { local A=1; vllm serve $A; }; f",
        "set -eu\nreadonly A=1\n( vllm serve $A ) &\nwait",
        f"eval {VLLM}",
        f"eval {shlex.quote(VLLM)}",
    ],
)
def test_the_words_are_those_that_bash_passes(script, tmp_path):
    assert read_command(script).invocation.words == passed_by_bash(script, tmp_path)


PIECES = ["a", "--b", "$A", "${A}", '"$A"', "'$A'", " x{a,b} ", *"='\"\\#,./:   \n", "\\\n", " >log "]


@needs_bash
@given(st.lists(st.sampled_from(PIECES), max_size=9))
def test_random_text_is_split_as_in_bash_or_reported_as_unknown(tmp_path, pieces):
    script = f"A='x y'\nvllm serve {''.join(pieces)}\n"
    try:
        words = read_command(script).invocation.words
    except (UsageError, CannotCheckError):
        return
    assert "\ue000" in "".join(words) or words == passed_by_bash(script, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        f"$ vllm serve /t \\\n> {FLAG}\nINFO it's ready (pid=1)",
        f"vllm serve /t \\\r\n>   {FLAG}\r\n",
        f"(env) me@box:~/x$ {VLLM}",
        f"> vllm serve /t \\\n>   {FLAG}",
        f"\ufeff    vllm serve /t \\\n      {FLAG}",
        f"Install it:\n```sh\npip install vllm\n```\nThen:\n```bash\n{VLLM}\n```\nThat's all.",
        f"#!/bin/bash\n#SBATCH -N 1\nset -e\npkill -f 'vllm serve'\necho starting vllm serve\nsrun -n 1 {VLLM}\nwait",
        f"sudo -E env A=$(hostname | cut -c1) nohup timeout -s KILL 1h uv run --with vllm {VLLM} 2>&1 | tee log &",
        f"exec $PYTHON -m vllm.entrypoints.cli.main serve /t {FLAG}",
        *(f"{front} {shlex.quote(VLLM)}" for front in ("ssh -p 22 -t me@box", "sbatch -N1 --wrap", "bash -lc")),
        f"sbatch --wrap={shlex.quote('cd /x && ' + VLLM)}",
        f"tmux new -d -s serve {shlex.quote(VLLM)}",
        f"ssh box bash <<'EOF'\n{VLLM}\nEOF",
        f"ssh box <<'EOF'\n{VLLM}\nEOF",
        f"cat > run.sh <<'EOF'\n{VLLM}\nEOF\nbash run.sh",
        f"docker pull vllm/vllm-openai; sudo docker run -it --name llama-server -p80:80 vllm/vllm-openai /t {FLAG}",
        f"docker run --rm --entrypoint vllm vllm/vllm-openai serve /t {FLAG}",
        f"docker run $MORE --gpus all $IMAGE {VLLM}",
        f"docker exec -it box {VLLM}",
        f"sudo pkill -f 'vllm serve'; docker rm llama-server; {VLLM} \\",
        f"```\nexport T=/t\n```\n```python\nprint(1)\n```\n```\nvllm serve $T {FLAG}\n```",
        f"Run:\n{VLLM}",
        f"command: >\n  vllm serve /t\n  {FLAG}\n",
        f"command: >-\n  /t\n  {FLAG}",
        f"services:\n  a:\n    image: vllm/vllm-openai\n    command: |\n      /t\n      {FLAG}\n  b: {{command: x}}",
        f"image: vllm/vllm-openai\ncommand: {json.dumps(WORDS)}",
        f"image: x\nentrypoint: [vllm, serve]\ncommand: {json.dumps(WORDS)}",
        f"kind: Pod\nspec:\n  containers:\n  - name: a\n    command: [vllm, serve]\n    args: {json.dumps(WORDS)}",
        f"- name: a\n  env: [{{name: T, value: /t}}]\n  command: {LIST.replace('/t', '$(T)')}",
        f"  command: [/bin/sh, -c]\n  args:\n    - |\n      T=/t\n      vllm serve $T \\\n        {FLAG}",
        f"- vllm\n- serve\n- /t\n- --speculative-config\n- '{JSON}'",
        f"resources: {{}}\nrun: |\n  {VLLM}",
        LIST,
        f"CMD {LIST}",
        f"FROM x\nENV T=/t\nCMD vllm serve $T \\ \n  # why\n  {FLAG}",
        f"FROM vllm/vllm-openai\nCMD {json.dumps(WORDS)}",
    ],
)
def test_the_server_is_found_in_every_supported_kind_of_text(text):
    command = read_command(text)
    assert (command.invocation.words, command.flags.command_issues, command.flags.warnings) == (WORDS, (), ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            f"vllm serve /t\n  {FLAG}",
            "does not receive --speculative-config, because line 1 does not end with a backslash",
        ),
        (f"vllm serve /t \\\n --port 1 \\ \n  {FLAG}", "a space follows the backslash on line 2"),
        (f"vllm serve /t \\\n  # --port 1 \\\n  {FLAG}", "the comment on line 2 ends the command"),
        (f"vllm serve /t \\\n\n  {FLAG}", "an empty line after line 1"),
        (f"vllm serve /t --speculative-config\n'{JSON}'", "line 1 does not end with a backslash"),
        (f"docker run --gpus all\n -p 1:1 vllm/vllm-openai /t {FLAG}", "is never started, because line 1"),
        (f"vllm serve\n  t {FLAG}", "line 1 does not end with a backslash"),
        (f"command: >\n  {VLLM}\n  # --port 1", "receives a comment as an argument"),
        (f"ssh box {VLLM}", "ssh passes them to a second shell"),
        (f"vllm serve /t --speculative-config {JSON}", "needs JSON for --speculative-config"),
        (VLLM.replace("'", "\u2019"), "needs JSON for --speculative-config"),
        (VLLM.replace("/d", "$DRAFT"), "the name of a variable"),
        (VLLM.replace("/t ", "/t\xa0"), "no-break space"),
        (f"command: >\n  vllm serve /t \\\n  {FLAG}\n", "a space follows a backslash"),
        (f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1\n{VLLM} --max-model-len 1M", "rejects a --max-model-len"),
    ],
)
def test_a_shell_mistake_fails_and_the_message_names_it(draft, target, text, cause):
    report = validate(draft.save(), target=target, command=text)
    assert cause in " ".join(finding.message for finding in report.failures)


def test_the_draft_is_found_even_after_a_missing_backslash(draft, target):
    report = validate(None, command=f"vllm serve {target}\n  {FLAG.replace('/d', str(draft.save()))}")
    assert (report.engines["vllm"].verdict, report.ok) == ("degrades", False)


def test_a_lost_flag_that_the_draft_does_not_need_is_a_warning(draft, target):
    report = validate(draft.save(), target=target, command=f"{VLLM}\n  --api-key SECRET")
    assert (report.ok, found(report, "warning")) == (True, ["serving-command"])
    assert ("--api-key" in str(report), "SECRET" in str(report)) == (True, False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{VLLM} -tp $(nvidia-smi -L | wc -l)", "-tensor-parallel-size is"),
        (f"TP=${{TP:-2}}; {VLLM} -tp $TP", '"$TP", whose value is not known'),
        (f"TP=1; if big; then TP=2; fi; {VLLM} -tp $TP", '"$TP", whose value is not known'),
        (f"TP=1; [ -n x ] && TP=2; {VLLM} -tp $TP", '"$TP", whose value is not known'),
        ('vllm serve /t --enforce-eager "${MORE[@]}"', "may contain more flags"),
        ("vllm serve /t ...", "may contain more flags"),
        ('vllm serve /t --speculative-config "$(cat a.json)"', "contains a variable"),
        (f"{VLLM} -tp <number of GPUs>", "whose value is not known"),
        (f"command: {LIST[:-1]}, -tp, '{{{{ .Values.tp }}}}']", "whose value is not known"),
        (f"TP=1; f() {{ {VLLM} -tp $TP; }}; TP=8; f", '"$TP", whose value is not known'),
        (f"source settings.sh; {VLLM} --max-model-len 1M", "may reject a --max-model-len"),
        ("llama-server.exe -m a ^\n -md b", "PowerShell or cmd"),
        (f"{VLLM} --omni", "vLLM Omni"),
        ("bash start.sh", "No server command was found"),
        (f"my-scheduler {VLLM}", "No server command was found"),
        (f"docker run vllm/vllm-openai {VLLM}", "entrypoint"),
        (f"if then\n{VLLM}", "line 1 could not be parsed as bash"),
        (f"args:\n  - --speculative-config\n  - {JSON}", "as a mapping"),
        ("command: [vllm, serve", "not valid YAML"),
        ("CMD ['vllm', 'serve']", "not a JSON list"),
        ("export A='eval $A'; eval $A", "more than 50 scripts"),
    ],
)
def test_a_command_that_cannot_be_checked_exits_3_with_the_reason(draft, target, cli, text, cause):
    status, out, err = cli("validate", draft.save(), "--target", target, "--command", text)
    assert (status, cause in " ".join((out + err).split())) == (3, True)


def test_a_variable_in_an_unchecked_flag_does_not_matter(draft, target):
    line = f'{VLLM} --port "$(a | b)" --host ${{HOST:-x}} --api-key=$KEY'.replace('"/d"', "\"'$DRAFT'\"")
    assert validate(draft.save(), target=target, command=line).ok


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve " + "a " * 1_000_000,
        "A=12345678;" + "A=$A$A;" * 99 + VLLM,
        "A=(a);" + 'A=("${A[@]}" "${A[@]}");' * 99 + VLLM,
        "A=12345678;" + "A+=$A;" * 99 + VLLM,
        "(" * 20_000 + VLLM + ")" * 20_000,
        "[" * 30_000,
        "command: " + "[" * 30_000,
        "env " * 20_000,
        "a;" * 40_000,
        "<a" * 40_000,
    ],
    ids=range(10),
)
def test_oversized_input_is_rejected_quickly(text):
    start = time.process_time()
    with pytest.raises((UsageError, CannotCheckError)):
        read_command(text)
    assert time.process_time() - start < 10
