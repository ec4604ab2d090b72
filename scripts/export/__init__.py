"""Build the files in schemas/ from the pydantic models, the cross-field constraints and the tensor table."""

import json
from functools import cache

from eagle3_spec.algorithms.dflash.config import BlockConfig, SpeculatorsBlockConfig
from eagle3_spec.algorithms.eagle3.config import ConfigV2, SpeculatorsConfig
from eagle3_spec.algorithms.eagle3.config_v1 import ConfigV1
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.estimate import SpeedupEstimate
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.inspection import Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.probe import ProbeReport, Ranking
from eagle3_spec.report.validation import Report
from eagle3_spec.report.vocab import VocabReport
from eagle3_spec.spec.schemas import DRAFT_2020_12
from scripts.export import constraints, dflash
from scripts.export.kimi import KimiK2Instruct
from scripts.export.tensors import exported_table

MODELS = {
    "config/v1": ConfigV1,
    "config/v2": ConfigV2,
    "speculators/v1": SpeculatorsConfig,
    "dflash/v1": BlockConfig,
    "dflash-speculators/v1": SpeculatorsBlockConfig,
    "profiles/kimi-k2-instruct": KimiK2Instruct,
    "report/v1": Report,
    "probe/v1": ProbeReport,
    "inspect/v1": Inspection,
    "launch/v1": Launch,
    "fix/v1": FixResult,
    "diff/v1": Comparison,
    "ranking/v1": Ranking,
    "vocab/v1": VocabReport,
    "estimate/v1": SpeedupEstimate,
}
CONSTRAINTS = {
    "config/v1": constraints.config_v1,
    "config/v2": constraints.config_v2,
    "speculators/v1": constraints.speculators,
    "dflash/v1": dflash.standard_constraints,
    "dflash-speculators/v1": dflash.speculators_constraints,
}
TENSOR_TABLES = {"tensors/v1": exported_table, "dflash-tensors/v1": dflash.exported_table}
LINE_LENGTH = 120


@cache
def document(name: str) -> dict:
    """Return the contents of schemas/NAME.json."""
    identity = {"$id": f"urn:eagle3-spec:{name.replace('/', ':')}"}
    if name in TENSOR_TABLES:
        return identity | TENSOR_TABLES[name]()
    cross_field = {"allOf": list(CONSTRAINTS[name]())} if name in CONSTRAINTS else {}
    schema = MODELS[name].model_json_schema()
    if name == "dflash/v1":  # a constraint requires this key, except in a config from transformers
        schema["required"].remove("vocab_size")
    return {"$schema": DRAFT_2020_12} | identity | schema | cross_field


def json_text(value: object, indent: str = "", label: str = "") -> str:
    """Format JSON with each short object or list on one line, so that nested conditions are easy to read."""
    line = indent + label + json.dumps(value, ensure_ascii=False)
    if len(line) < LINE_LENGTH or not isinstance(value, dict | list | tuple):
        return line
    if isinstance(value, dict):
        opening, closing = "{}"
        members = [json_text(member, indent + "  ", f'"{key}": ') for key, member in value.items()]
    else:
        opening, closing = "[]"
        members = [json_text(member, indent + "  ") for member in value]
    lines = ",\n".join(members)
    return f"{indent}{label}{opening}\n{lines}\n{indent}{closing}"
