"""`validate --command` never prints a secret from the serving command, such as an API key."""

import json

import pytest

from eagle3_spec import UsageError, validate_checkpoint

COMMANDS_WITH_SECRETS = [
    "{serve} --api-key one 'SECRET$x'",
    "{serve} --api-key=SECRET$x",
    "{serve} --served-model-name one 'SECRET$x'",
    "{serve} --enable-auth 'SECRET`x`'",
    "{serve} --dtype 'auto --api-key SECRET'",
    "HF_TOKEN=SECRET {serve} --hf-token SECRET",
    "vllm serve --api-key one SECRET --speculative-config '{config}'",
    "vllm serve --api-key one SECRET/abc --speculative-config '{config}'",
    "vllm serve --header one SECRET --speculative-config '{config}'",
    "vllm serve '{target} --api-key SECRET' --speculative-config '{config}'",
    "vllm serve https://user:SECRET@localhost/model?token=SECRET --speculative-config '{config}'",
    "vllm serve {target} --speculative-config '{{\"model\": 1}} --api-key SECRET'",
    "{serve} --api-key -SECRET",
    "{serve} --api-kee SECRET --api-key:SECRET --port SECRET",
    "{serve} \\ \n --api-key=SECRET",
    "KEY=SECRET; {serve} -tp $KEY",
    "vllm serve --hf-token one SECRET --speculative-config '{config}'",
    "command: [vllm, serve, --api-key, SECRET",
    "sglang serve {target} --speculative-draft-attention-backend 'a --api-key SECRET'",
    "sglang serve {target} --api-key one 'SECRET$x' --speculative-algorithm EAGLE3",
]


@pytest.mark.parametrize("line", COMMANDS_WITH_SECRETS)
@pytest.mark.parametrize("form", ["text", "json"])
def test_no_output_prints_a_secret_from_a_command(draft, target, cli, line, form):
    config = json.dumps({"method": "eagle3", "model": str(draft.save()), "num_speculative_tokens": 3})
    line = line.format(serve=f"vllm serve {target} --speculative-config '{config}'", config=config, target=target)
    _, out, err = cli("validate", draft.folder, "--command", line, "--format", form)
    assert (bool(out + err), "SECRET" in out + err) == (True, False)


def test_a_command_that_lost_its_quotes_prints_no_secret(cli):
    status, _, err = cli("validate", "--command", "vllm", "serve", "model", "--api-key", "SECRET", "--hf-token=SECRET")
    assert (status, "--api-key" in err, "SECRET" in err) == (2, True, False)
    with pytest.raises(UsageError, match=r"not a list.$"):
        validate_checkpoint(command=["vllm", "serve", "--api-key", "SECRET"])


@pytest.mark.parametrize("end", [",}", ', "model": "$DRAFT}'])
def test_a_speculative_config_that_cannot_be_read_is_not_printed(cli, draft, target, end):
    command = f"""vllm serve {target} --speculative-config '{{"hf_token": "sesame"{end}'"""
    status, out, err = cli("validate", draft.save(), "--command", command)
    assert (status != 0, "--speculative-config" in out + err, "sesame" in out + err) == (True, True, False)
