"""What the ``server`` fixture serves, and how."""

import hashlib
from http.server import BaseHTTPRequestHandler

BODY = bytes(range(256)) * 100


class Handler(BaseHTTPRequestHandler):
    """Serves any path that ends in a name of ``server.files``, with the hub's headers."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        body = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        commit = hashlib.sha1(repr(self.server.files).encode()).hexdigest()
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        if body is None:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if self.server.files else "RepoNotFound"
            )
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.do_HEAD()[: self.server.limit])

    def log_message(self, *_):
        pass
