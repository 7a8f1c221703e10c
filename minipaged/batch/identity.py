"""What each record says about the run that made it, so that no rerun mixes two jobs in one file."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from minipaged.batch.lines import Line
from minipaged.config import EngineConfig

Json = dict[str, Any]

FORMAT = 2
OPTION_FLAGS = "--format, --dtype, --kv-cache-dtype or --quantization"
FORMAT_1_OPTION_FLAGS = "--format, --dtype, --kv-cache-dtype, --quantization or --max-model-len"
# The engine's options that change what is asked, or how an answer is read.
SETTINGS = ("tool_call_parser", "reasoning_parser", "override_generation_config")
NUMBER_FORMATS = ("dtype", "kv_cache_dtype", "quantization")


@dataclass(frozen=True)
class Flags:
    """The command's. The pool and the device are not compared: they may change after a crash."""

    model: str
    kind: str  # of the input
    sampling: Json
    framing: Json
    engine: Json  # those that were given

    def settings(self) -> Json:
        of_engine = {name: self.engine[name] for name in SETTINGS if name in self.engine}
        return self.sampling | self.framing | of_engine

    def number_formats(self) -> Json:
        config = EngineConfig(**self.engine)
        return {name: getattr(config, name) for name in NUMBER_FORMATS}


@dataclass(frozen=True)
class Identity:
    format: int
    settings: str  # which go into each record's key
    marks: dict[str, str]  # fields of every record
    limit: dict[str, str]  # a field of the records that the run's length limit has cut off

    @classmethod
    def of(cls, flags: Flags, fingerprint: str, commit: str | None) -> "Identity":
        """An answer that ended by itself holds under any limit, so a rerun may give more room."""
        settings = flags.settings()
        limits = [settings.pop("max_tokens", None), flags.engine.get("max_model_len")]
        marks = {"commit": commit} if commit else {}
        marks |= {"model": fingerprint, "options": _hash_json([flags.kind, flags.number_formats()])}
        return cls(FORMAT, _as_json(settings), marks, {"limit": _hash_json(limits)})

    @classmethod
    def in_format_1(cls, flags: Flags, has_options: bool) -> "Identity":
        """It knows a model only by its name. Its earliest files have no `options` either."""
        name = os.path.realpath(flags.model) if os.path.isdir(flags.model) else flags.model
        settings = flags.settings() | {"model": name}
        # Its releases ignored some of the model's settings, which one must now turn off to go on.
        overrides = EngineConfig(**flags.engine).override_generation_config
        if all(value is None for value in overrides.values()):
            settings.pop("override_generation_config", None)
        settings |= {name: flags.engine.get(name) for name in ("revision", "tokenizer")}
        options = flags.number_formats() | {"max_model_len": flags.engine.get("max_model_len")}
        if not has_options:  # that release lacked these flags, so a run with one is another job
            later = flags.engine.keys() & {"kv_cache_dtype", "quantization"}
            settings |= {name: flags.engine[name] for name in later}
        marks = {"options": _hash_json([flags.kind, options])} if has_options else {}
        return cls(1, _as_json(settings), marks, {})

    def key(self, line: Line) -> str:
        return _hash(f"{self.settings}\n{line.number}\n{line.text}", size=8)

    def conflict(self, record: Json) -> str | None:
        """How the run that made a record differs from this one, other than in its key."""
        ours = {"format": self.format} | self.marks | self.limit
        match next((name for name in ours if record.get(name, ours[name]) != ours[name]), None):
            case "format":
                return "holds the results of two jobs"
            case "commit":
                return f"was made by another model, or by this at --revision {record['commit']}"
            case "model":
                return "was made with other weights, or another config, tokenizer or chat template"
            case "options":
                flags = OPTION_FLAGS if self.format == FORMAT else FORMAT_1_OPTION_FLAGS
                return f"was made with another {flags}"
            case "limit":
                return "was made with another --max-tokens or --max-model-len, which cut some off"
        return None


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _hash_json(value: Any) -> str:
    return _hash(_as_json(value), size=4)


def _hash(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()
