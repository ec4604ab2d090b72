"""The JSON Schemas, generated from the models. The files under schemas/ are this module's output."""

import json
from typing import Any

from pydantic import BaseModel

from eagle3_spec.errors import UsageError
from eagle3_spec.report.diff import Comparison
from eagle3_spec.report.fix import FixResult
from eagle3_spec.report.inspection import Inspection
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.probe import ProbeReport
from eagle3_spec.report.validation import Report
from eagle3_spec.spec.config.kimi import KimiK2Instruct
from eagle3_spec.spec.config.models import ConfigV1, ConfigV2
from eagle3_spec.spec.config.speculators import SpeculatorsConfig
from eagle3_spec.wording import suggestion

DRAFT_2020_12 = "https://json-schema.org/draft/2020-12/schema"
MODELS: dict[str, type[BaseModel]] = {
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
PROFILES = [name.removeprefix("profiles/") for name in MODELS if name.startswith("profiles/")]


def schema(name: str) -> dict[str, Any]:
    key = f"profiles/{name}" if name in PROFILES else name.removesuffix(".json")
    if key not in MODELS:
        raise UsageError(f"There is no schema {name!r}.{suggestion(name, MODELS)} Known: {', '.join(MODELS)}.")
    head = {
        "$schema": DRAFT_2020_12,
        "$id": f"urn:eagle3-spec:{key.replace('/', ':')}",
    }
    return head | MODELS[key].model_json_schema()


def schema_text(name: str) -> str:
    return json.dumps(schema(name), indent=2, ensure_ascii=False) + "\n"
