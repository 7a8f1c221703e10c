import pytest

from minipaged.engine.engine import Engine
from support.batches import read
from support.commands import invoke


@pytest.fixture
def run(tiny_folder, tmp_path):
    """Saves `content` as the input, and answers it into out.jsonl."""

    def run(content, *flags, name="in.txt", encoding="utf-8", model=tiny_folder, limit=5):
        (tmp_path / name).write_bytes(content.encode(encoding))
        files = ["--input", tmp_path / name, "--output", tmp_path / "out.jsonl"]
        length = ["--max-tokens", limit] if limit else []
        result = invoke("generate", "-m", model, *length, *files, *flags)
        result.records = sorted(read(tmp_path / "out.jsonl"), key=lambda record: record["line"])
        return result

    return run


@pytest.fixture
def requests(monkeypatch):
    """All that any engine is given."""
    seen, enqueue = [], Engine.enqueue

    def watched(engine, request, *arguments, **options):
        seen.append(request)
        enqueue(engine, request, *arguments, **options)

    monkeypatch.setattr(Engine, "enqueue", watched)
    return seen
