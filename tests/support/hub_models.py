"""Model directories in transformers' layout, and a mock of the Hugging Face Hub."""

import hashlib
import http.server
import json
import re
from urllib.parse import unquote, urlsplit

import onnx
from onnx.external_data_helper import convert_model_to_external_data, write_external_data_tensors

from tests.support.small_queries import build_detr

LABELS = ("cat", "dog", "bird")
MODEL_CONFIG = {
    "model_type": "detr",
    "architectures": ["DetrForObjectDetection"],
    "id2label": dict(enumerate(LABELS)),
}
PREPROCESSOR_CONFIG = {"image_processor_type": "DetrImageProcessor", "image_mean": 0.5, "image_std": 0.25}


def build_repository(model=None, config=MODEL_CONFIG, preprocessor=PREPROCESSOR_CONFIG):
    """Return the content of each file by its path. A configuration that is None has no file."""
    configs = {"config.json": config, "preprocessor_config.json": preprocessor}
    files = {name: json.dumps(x, indent=2).encode() for name, x in configs.items() if x is not None}
    return files | {"onnx/model.onnx": (model or build_detr())["model.onnx"]}


def move_weights_to_file(files, name, directory):
    """Return `files` with the model's weights as the external data file `name`."""
    model = onnx.load_from_string(files["onnx/model.onnx"])
    convert_model_to_external_data(model, location=name, size_threshold=200)
    write_external_data_tensors(model, str(directory))
    data = (directory / name).read_bytes()
    return files | {"onnx/model.onnx": model.SerializeToString(), f"onnx/{name}": data}


def write_directory(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


class MockHub(http.server.ThreadingHTTPServer):
    """Serves the repository owner/name on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.revisions = {"main": build_repository()}
        self.failures = {}
        """The status and the X-Error-Code for each request whose path contains the key."""
        self.downloads, self.requests = [], []


def compute_commit_hash(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class _HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((path, self.headers["User-Agent"]))
        for pattern, (status, error_code) in hub.failures.items():
            if pattern in path:
                return self.send_content(b"", status, {"X-Error-Code": error_code})
        if not (match := re.fullmatch(r"(?:/api/models)?/owner/name(?:/(\w+)/([^/]+)/?(.*))?", path)):
            return self.send_content(b"", 401, {"X-Error-Code": "RepoNotFound"})
        endpoint, revision, name = (unquote(x or "") for x in match.groups())
        commits = {compute_commit_hash(files): files for files in hub.revisions.values()}
        if (files := (hub.revisions | commits).get(revision or "main")) is None:
            return self.send_content(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        blob_ids = {key: hashlib.sha1(content).hexdigest() for key, content in files.items()}
        if endpoint == "resolve":
            hub.downloads += [name] * (self.command == "GET")
            headers = {"X-Repo-Commit": compute_commit_hash(files), "ETag": f'"{blob_ids[name]}"'}
            return self.send_content(files[name], 200, headers)
        tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": blob_ids[x]} for x in files]
        tree.append({"type": "directory", "path": "onnx", "oid": "0" * 40})
        info = {"id": "owner/name", "sha": compute_commit_hash(files)}
        return self.send_content(json.dumps(tree if endpoint == "tree" else info).encode(), 200, {})

    def do_HEAD(self):
        self.do_GET()

    def send_content(self, content, status, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass
