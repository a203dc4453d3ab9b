"""The Hugging Face Hub's routes for one model, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "lab/model"


class MockHub(ThreadingHTTPServer):
    """As a mirror, it has no listing and its 404 has no headers. Otherwise it is like the real Hub."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_mirror = True
        self.commits, self.main = {}, None
        self.fault = lambda method, name: None
        """Gives a status, a status with its error code, "cut", "short" or "silence" to spoil an answer."""
        self.closing = threading.Event()

    def push(self, files):
        self.main = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[self.main] = dict(files)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith(f"/{MODEL}/resolve/"):
            self._file(*self.path.removeprefix(f"/{MODEL}/resolve/").split("/", 1))
        elif self.path.startswith(f"/api/models/{MODEL}") and not self.server.is_mirror:
            self._listing()
        else:
            self._answer(404)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _file(self, revision, name):
        hub = self.server
        fault = hub.fault(self.command, name)
        commit = hub.main if revision == "main" else revision
        content = hub.commits.get(commit, {}).get(name)
        if fault == "silence":
            hub.closing.wait(30)
        elif fault == "cut":
            self.connection.close()
        elif fault == "short":
            self._answer(200, {"Content-Length": len(content)}, content[:-1])
        elif fault:
            status, code = fault if isinstance(fault, tuple) else (fault, None)
            self._answer(status, {"X-Error-Message": "Come back later.", "X-Error-Code": code})
        elif content is not None:
            self._answer(200, {"X-Repo-Commit": commit, "ETag": _blob(content)}, content)
        elif hub.is_mirror:
            self._answer(404)
        else:
            self._answer(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    def _listing(self):
        answer = {"id": MODEL, "sha": self.server.main}
        if "/tree/" in self.path:
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": _blob(content)}
                for name, content in self.server.commits[self.server.main].items()
            ]
        self._answer(200, body=json.dumps(answer).encode())

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _blob(content):
    return hashlib.sha1(content).hexdigest()
