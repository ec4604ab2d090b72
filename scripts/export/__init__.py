"""The files under schemas/, from the models, the constraints across fields and the tensor table."""

import json
from functools import cache

from eagle3_spec.algorithms.eagle3.config import ConfigV2, SpeculatorsConfig
from eagle3_spec.algorithms.eagle3.config_v1 import ConfigV1
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.inspection import Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.report.validation import Report
from eagle3_spec.spec.schemas import DRAFT_2020_12
from scripts.export import constraints
from scripts.export.kimi import KimiK2Instruct
from scripts.export.tensors import exported_table

MODELS = {
    "config/v1": ConfigV1,
    "config/v2": ConfigV2,
    "speculators/v1": SpeculatorsConfig,
    "profiles/kimi-k2-instruct": KimiK2Instruct,
    "report/v1": Report,
    "probe/v1": ProbeReport,
    "inspect/v1": Inspection,
    "launch/v1": Launch,
    "fix/v1": FixResult,
    "diff/v1": Comparison,
}
CONSTRAINTS = {"config/v1": constraints.classic, "config/v2": constraints.flat, "speculators/v1": constraints.nested}
WIDTH = 120


@cache
def document(name: str) -> dict:
    identity = {"$id": f"urn:eagle3-spec:{name.replace('/', ':')}"}
    if name == "tensors/v1":
        return identity | exported_table()
    across_fields = {"allOf": list(CONSTRAINTS[name]())} if name in CONSTRAINTS else {}
    return {"$schema": DRAFT_2020_12} | identity | MODELS[name].model_json_schema() | across_fields


def json_text(value: object, indent: str = "", label: str = "") -> str:
    """JSON that keeps whatever fits on one line there, so that a person can read a nested condition."""
    line = indent + label + json.dumps(value, ensure_ascii=False)
    if len(line) < WIDTH or not isinstance(value, dict | list | tuple):
        return line
    is_object = isinstance(value, dict)
    members = [(f'"{key}": ', item) for key, item in value.items()] if is_object else [("", item) for item in value]
    opening, closing = "{}" if is_object else "[]"
    lines = ",\n".join(json_text(item, indent + "  ", key) for key, item in members)
    return f"{indent}{label}{opening}\n{lines}\n{indent}{closing}"
