"""A Hugging Face hub on the loopback address, which serves the folders ROOT/OWNER/REPO."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.downloads = [], []
        self.failures = {}  # a status and an error code, for a repository or a file


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if path.count("/") < 3:
            return self._send(404, b"{}")
        owner, repo, *rest = path.removeprefix("/api/models").strip("/").split("/")
        name, file = f"{owner}/{repo}", "/".join(rest[2:])
        folder = hub.root / name
        missing = None if folder.is_dir() else (404, "RepoNotFound")
        if failure := hub.failures.get(name) or hub.failures.get(file) or missing:
            return self._send(failure[0], b"{}", {"X-Error-Code": failure[1]})
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        oids = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        commit = hashlib.sha1(repr(oids).encode()).hexdigest()
        if rest[:1] == ["resolve"]:
            hub.downloads += [file] * (self.command == "GET")
            return self._send(200, files[file], {"X-Repo-Commit": commit, "ETag": oids[file]})
        listing = [
            {"type": "file", "path": file, "rfilename": file, "size": len(data), "oid": oids[file]}
            for file, data in files.items()
        ]
        info = listing if rest[:1] == ["tree"] else {"id": name, "sha": commit, "siblings": listing}
        return self._send(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
