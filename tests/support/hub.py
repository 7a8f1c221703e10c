"""A hub on loopback, with one repository. Its fixtures are in loading/conftest.py."""

import hashlib
import http.server
import json
from urllib.parse import urlsplit

NAME = "someone/tiny"
FIRST, SECOND = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        match urlsplit(self.path).path.replace(f"/{NAME}", "/NAME").split("/")[1:]:
            case ["api", "models", "NAME"]:
                self.describe(hub.branches["main"])
            case ["api", "models", "NAME", "revision", branch] if branch in hub.branches:
                self.describe(hub.branches[branch])
            case ["api", "models", "NAME", "revision", _]:
                self.refuse(404, "RevisionNotFound")
            case ["NAME", "resolve", *_] if hub.is_gated:
                self.refuse(401, "GatedRepo")
            case ["NAME", "resolve", revision, *path]:
                self.send_file(hub.branches.get(revision, revision), "/".join(path))
            case _:
                self.refuse(401, "RepoNotFound")

    do_HEAD = do_GET

    def send_file(self, commit, filename):
        hub, data = self.server, self.server.files[commit][filename]
        if (wanted := self.headers["Range"]) and hub.sends_ranges:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            hub.bytes_in_ranges += len(piece := data[first : last + 1])
            self.answer(piece, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, 206)
        else:
            hub.asked_for.add(filename)
            self.answer(data, {"X-Repo-Commit": commit})

    def describe(self, commit):
        files = [{"rfilename": name} for name in self.server.files[commit]]
        self.answer(json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode())

    def refuse(self, status, code):
        self.answer(b"", {"X-Error-Code": code}, status)

    def answer(self, body, headers=None, status=200):
        self.send_response(status)
        about = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (about | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
