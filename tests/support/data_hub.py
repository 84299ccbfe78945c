"""As much of the Hugging Face Hub's protocol as `datasets` needs to stream one data set, on loopback."""

import json
from urllib.parse import parse_qs, unquote, urlsplit

from data_server import Handler

NAME = "owner/corpus"


def handler_for(branches):
    """`branches` maps names to commits. The files of each commit are in a folder of that name."""

    class Hub(Handler):
        def do_GET(self):
            kind, revision, *rest = [
                *unquote(urlsplit(self.path).path).partition(NAME)[2].split("/")[1:],
                "",
                "",
            ]
            self.commit = branches.get(revision or "main", revision)
            root = self.server.root / self.commit
            path = root.joinpath(*rest)
            asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            if not path.exists():
                self.send(404, b"", {"X-Error-Code": "EntryNotFound" if root.exists() else "RevisionNotFound"})
            elif kind == "resolve":
                self.send_file(path.read_bytes())
            elif kind == "tree":
                found = path.rglob("*") if "recursive=true" in self.path.lower() else path.iterdir()
                self.send_json([describe(each, root) for each in found])
            elif kind == "paths-info":
                self.send_json([describe(root / each, root) for each in asked["paths"] if (root / each).exists()])
            else:
                self.send_json({"id": NAME, "sha": self.commit})

        do_HEAD = do_POST = do_GET

        def send_file(self, content):
            headers = {"X-Repo-Commit": self.commit, "ETag": f'"{self.commit}"'}
            if "Range" not in self.headers:
                return self.send(200, content, headers)
            start, last = self.headers["Range"].removeprefix("bytes=").split("-")
            body = content[int(start) : int(last or len(content)) + 1]
            span = f"bytes {start}-{int(start) + len(body) - 1}/{len(content)}"
            self.send(206, body, {**headers, "Content-Range": span})

        def send_json(self, value):
            self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

        def send(self, status, body, headers):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

    return Hub


def describe(path, root):
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": str(path.relative_to(root)), "size": path.stat().st_size, "oid": "0" * 40}
