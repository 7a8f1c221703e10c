"""What `--chat`, `--system`, `--template` and `--json-schema` put around each prompt."""

import json
from pathlib import Path
from typing import Any

from minipaged import checks
from minipaged.batch.template import Template
from minipaged.batch.text_files import TextFile
from minipaged.sampling.structured import StructuredOutputsParams

# A schema's unknown keywords are ignored. So an example of an answer would pass for a schema that
# allows anything, and so would a wrapper around a schema. Neither has one of these.
TELLING_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref"}
TELLING_KEYWORDS |= {"anyOf", "oneOf", "allOf"}
LONGEST_SCHEMA_FILE = 2**24  # bytes


class Framing:
    def __init__(
        self,
        chat: bool = False,
        system: str | None = None,
        template: str | None = None,
        schema_path: Path | None = None,
    ) -> None:
        self.is_chat, self.system = chat or system is not None, system
        self.template = None if template is None else Template(template)
        self.constraint, schema = None, None
        if schema_path:
            schema = read_schema(schema_path)
            with checks.explain_failure(f"Cannot use {schema_path}"):
                self.constraint = StructuredOutputsParams(json=schema)
        # The schema as text, since the order of its properties is the order of an answer's.
        flags = {"--system": system, "--template": template}
        flags["--json-schema"] = json.dumps(schema) if schema else None
        self.flags: dict[str, Any] = {k: v for k, v in flags.items() if v is not None}
        if self.is_chat:
            self.flags["--chat"] = True


def read_schema(path: Path) -> dict[str, Any]:
    text_file = TextFile(path)
    checks.integer(f"The number of bytes in {path}", path.stat().st_size, 0, LONGEST_SCHEMA_FILE)
    with text_file.open() as file, checks.explain_failure(f"{path} is not JSON"):
        schema = json.load(file, object_pairs_hook=_without_repeats)
    if not isinstance(schema, dict) or not schema.keys() & TELLING_KEYWORDS:
        example = '{"type": "object", "properties": {...}}'
        raise ValueError(f"{path} must hold a JSON schema and nothing around it, as in {example}.")
    return schema


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"an object has {name!r} twice.")
        fields[name] = value
    return fields
