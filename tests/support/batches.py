"""Reading and writing the files of `minipaged generate --input --output`."""

import json


def read(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def json_lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def openai_entry(custom_id, url="completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{url}", "body": body}
