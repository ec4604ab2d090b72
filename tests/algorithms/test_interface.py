"""Shared code names none of an algorithm's own keys and tensors."""

import re

import pytest

from testkit import ROOT

# Both algorithms have fc, d2t, t2d, draft_vocab_size and target_hidden_size, so shared code may name those.
EAGLE3_NAMES = re.compile(
    r"midlayer|hidden_norm|\binput_norm|fc_norm|aux_norm|eagle_config|aux_hidden_state|norm_before_|norm_output"
    r"|step_num|target_model_type|Eagle3(?!SpecError)|algorithms\.eagle3"
)
EAGLE3_EXCEPTIONS = {
    "engines/quantised.py",  # the words by which a quantiser's ignore list can name a layer
    "report/probe.py",  # two released keys of the probe's JSON report
    "commands/probe/captured.py",  # the name of a tensor in the files of captured states that SpecForge writes
    "runtime/load.py",  # the documented name of an argument of the loaded model
}
DFLASH_NAMES = re.compile(r"dflash_config|\bmask_token|sample_from_anchor|markov_|target_layer_ids|algorithms\.dflash")
DFLASH_EXCEPTIONS = {
    "engines/dflash.py",  # what the engines' loaders for these drafts have in common
    "runtime/load.py",  # the documented methods of the loaded model
}


@pytest.mark.parametrize(
    ("own_names", "exceptions"), [(EAGLE3_NAMES, EAGLE3_EXCEPTIONS), (DFLASH_NAMES, DFLASH_EXCEPTIONS)]
)
def test_only_the_algorithm_and_each_engines_own_code_name_its_keys_and_tensors(own_names, exceptions):
    package = ROOT / "src" / "eagle3_spec"
    names = (path.relative_to(package).as_posix() for path in package.rglob("*.py"))
    shared = [name for name in names if not re.match(r"algorithms/|facts/|engines/(?!commandline)\w+/", name)]
    naming = {name for name in shared if own_names.search((package / name).read_text("utf-8"))}
    assert naming == exceptions
