"""GuideLLM and lm-evaluation-harness against a real server: `make test-evals`."""

import json
import random

import pytest

from minipaged.config import DEFAULT_MODEL
from minipaged.loading.source import Source
from minipaged.text.tokenizer_files import load_tokenizer
from support.harness import ROOT, run_python
from support.servers import server_process

pytestmark = pytest.mark.evals

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Australia": "Canberra", "Canada": "Ottawa"}
CAPITALS |= {"Brazil": "Brasília", "Turkey": "Ankara", "Nigeria": "Abuja", "Morocco": "Rabat"}
CAPITALS |= {"Bhutan": "Thimphu", "Palau": "Ngerulmud", "Belize": "Belmopan", "Malawi": "Lilongwe"}
ASKING = {"doc_to_text": "Question: {{question}}\nAnswer:"}
TASKS = {
    "choose": ASKING
    | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": ASKING
    | {"output_type": "generate_until", "doc_to_target": " {{answer}}", "num_fewshot": 2}
    | {"target_delimiter": "", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 16}},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": ""}
    | {"doc_to_target": "{{question}} It is {{answer}}."},
}


@pytest.fixture(scope="module")
def folder():
    source = Source(DEFAULT_MODEL, None, False)
    load_tokenizer(source)
    return source.file("model.safetensors").parent


@pytest.fixture(scope="module")
def server(folder):
    with server_process(DEFAULT_MODEL, "--num-blocks", 512) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def questions(tmp_path):
    draw, rows = random.Random(0), []
    pairs = [(f"What is the capital of {country}?", city) for country, city in CAPITALS.items()]
    pairs += [(f"What is {n} times {n + 4}?", str(n * (n + 4))) for n in range(3, 15)]
    for index, (question, answer) in enumerate(pairs):
        alike = [other for _, other in pairs[index // 12 * 12 :][:12] if other != answer]
        choices = sorted([answer, *draw.sample(alike, 3)])
        rows += [{"question": question, "answer": answer, "choices": choices}]
        rows[-1]["label"] = choices.index(answer)
    (path := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def run_tool(tmp_path, *arguments):
    environment = {
        "PYTHONPATH": str(ROOT / "tests" / "support" / "loopback_only"),
        "HF_HOME": str(tmp_path),
    }
    environment |= dict.fromkeys(
        ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1"
    )
    run = run_python("-m", *arguments, **environment, NO_PROXY="*", OPENAI_API_KEY="none")
    assert run.returncode == 0 and "REFUSED HOST" not in run.stderr, run.stdout + run.stderr


def test_the_harness_scores_as_with_its_own_hf_model(server, folder, questions, tmp_path):
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(questions)}}}
    (tasks := tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():  # JSON is YAML
        task = task | data | {"task": name, "test_split": "test"}
        (tasks / f"{name}.yaml").write_text(json.dumps(task))

    def scores(model, settings):
        flags = ["--model", model, "--model_args", settings, "--device", "cpu", "--batch_size", 8]
        flags += ["--include_path", tasks, "--tasks", ",".join(TASKS)]
        run_tool(tmp_path, "lm_eval", *flags, "--output_path", tmp_path / model)
        (path,) = (tmp_path / model).rglob("results*.json")
        results = json.loads(path.read_text())["results"]
        return {
            (task, name.removesuffix(",none")): value
            for task, values in results.items()
            for name, value in values.items()
            if name.endswith(",none") and "stderr" not in name
        }

    url = f"{server.url}/v1/completions"
    ours = scores("local-completions", f"model=tiny,base_url={url},tokenizer={folder}")
    theirs = scores("hf", f"pretrained={folder},dtype=float32")
    for key, value in theirs.items():
        print(f"{' '.join(key):28} ours {ours[key]:<12.7g} hf {value:.7g}")
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert 0 < theirs["choose", "acc"] < 1 and 0 < theirs["write", "exact_match"] < 1


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_every_request(server, folder, questions, tmp_path, route):
    rows = [json.loads(line) for line in questions.read_text().splitlines()]
    lines = [json.dumps({"prompt": row["question"], "output_tokens_count": 12}) for row in rows]
    questions.write_text("\n".join(lines))
    before, report = server.metric("generation_tokens_total"), tmp_path / "report.json"
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": f"kind=max_requests,count={len(rows)}",
        "--tokenizer": f"kind=huggingface_auto,model={folder}",
        "--data": f"kind=json_file,path={questions}",
        "--output": f"kind=json,path={report}",
    }
    run_tool(tmp_path, "guidellm", "run", "--disable-progress", *sum(options.items(), ()))
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    print(route, totals)
    assert (totals["successful"], totals["errored"]) == (len(rows), 0)
    tokens = benchmark["metrics"]["output_token_count"]["successful"]["total_sum"]
    assert tokens == 12 * len(rows) == server.metric("generation_tokens_total") - before
