"""Hold a JSON report to the published schema, and to having no field that the schema leaves out."""

import json
from functools import cache
from importlib.resources import files

from jsonschema import Draft202012Validator


def schema():
    return json.loads(files("numdiff.report").joinpath("report.schema.json").read_text())


def _closed(node):
    if isinstance(node, list):
        return list(map(_closed, node))
    if not isinstance(node, dict):
        return node
    closed = {key: _closed(value) for key, value in node.items()}
    return {"additionalProperties": False, **closed} if "required" in node else closed


@cache
def _validator():
    return Draft202012Validator(_closed(schema()), format_checker=Draft202012Validator.FORMAT_CHECKER)


def validate(report):
    _validator().validate(report)
