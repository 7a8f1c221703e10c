"""What is done with entries in OpenAI's batch format without the server's code, or a model."""

import logging
import uuid
from collections.abc import Iterable
from typing import Any

from minipaged.batch.entry_fields import PROMPT_FIELDS
from minipaged.batch.json_files import parse_or_none
from minipaged.batch.lines import Line

logger = logging.getLogger("minipaged")

Json = dict[str, Any]


def is_openai_entry(fields: Any) -> bool:
    if not isinstance(fields, dict) or fields.keys() & PROMPT_FIELDS:
        return False
    return bool(fields.keys() & {"custom_id", "url", "body"})


def check_openai_entries(lines: Iterable[Line], model: str, is_chosen: bool, flags: Json) -> None:
    """`is_chosen` says that the user gave `model`. `flags` are those of a `Framing`."""
    names: set[str] = set()
    for line in lines:
        fields: Any = parse_or_none(line.text) if '"body"' in line.text else None
        if not is_openai_entry(fields) or not isinstance(fields.get("body"), dict):
            continue
        if flags:
            raise ValueError(
                f"Entry {line.number} is in OpenAI's batch format, which holds a whole request. "
                f"Put what {max(flags)} asks for in its body, and leave the flag out."
            )
        if name := fields["body"].get("model"):
            names.add(str(name)[:1000])
        if len(names) > 1:
            raise ValueError(f"The file asks for two models, {sorted(names)}. Split it by model.")
    if others := names - {model}:
        asks = f"The file asks for {min(others)[:80]!r}."
        if not is_chosen:
            raise ValueError(f"{asks} Give --model, to say which model is to answer.")
        logger.warning(f"{asks} {model!r} answers instead, and each result says so.")


def record(custom_id: Any, body: Json | None = None, error: Json | None = None) -> Json:
    name = uuid.uuid4().hex
    response = {"status_code": 200, "request_id": name, "body": body} if body else None
    return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": error}
