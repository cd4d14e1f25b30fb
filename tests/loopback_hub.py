"""As much of the Hub as pushing and loading need, on the loopback interface."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.private = {}, {}  # by repository: the files after each commit, and its visibility
        self.failures = {}  # by repository: the status of its commits, or "drop"
        self.read_only, self.branches = set(), set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        self.environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": "hf_dummy"}
        self.environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def files(self, repository):
        return self.commits[repository][-1]

    def sha(self, repository):
        return hashlib.sha1(f"{repository}{len(self.commits[repository])}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            hub.commits.setdefault(name, [{}])
            hub.private.setdefault(name, request.get("private") or request.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"})
        if self.path == "/api/validate-yaml":
            return self.reply({})
        name, action = re.match(r"/api/models/(.+?/.+?)/(\w+)/", self.path).groups()
        if action == "branch":
            hub.branches.add((name, self.path.rpartition("/")[2]))
            return self.reply({})
        if action == "preupload":
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        if failure := hub.failures.get(name):
            return None if failure == "drop" else self.reply({"error": "refused"}, failure)
        added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        hub.commits[name].append(hub.files(name) | {file["path"]: base64.b64decode(file["content"]) for file in added})
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{hub.sha(name)}", "commitOid": hub.sha(name)})

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        if path == "/api/whoami-v2":
            return self.reply({"name": "me", "orgs": []})
        name, rest = re.match(r"(?:/api/models)?/([^/]+/?[^/]*)(.*)", path).groups()
        if name not in hub.commits:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        files, commit = hub.files(name), {"X-Repo-Commit": hub.sha(name)}
        if rest == "/auth-check/write":
            return self.reply({"error": "read only"}, 403) if name in hub.read_only else self.reply({})
        if rest.startswith("/resolve/") and (content := files.get(rest.split("/", 3)[3])) is not None:
            return self.reply(content, 200, commit | {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})
        if re.fullmatch(r"/tree/[^/]+", rest):
            entries = ({"path": f, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for f, c in files.items())
            return self.reply([{"type": "file", **entry} for entry in entries])
        if not rest or rest.startswith("/revision/"):
            info = {"id": name, "sha": hub.sha(name), "private": bool(hub.private.get(name)), "tags": []}
            return self.reply(info | {"siblings": [{"rfilename": file} for file in files]})
        return self.reply({}, 404, commit | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET
