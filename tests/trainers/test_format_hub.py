"""`quantize=` with a hub name, through the hub's own client, against a server on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import torch
from safetensors.torch import load_file, save_file

from kuberefit.trainer.formats import quantized
from tests.real_engines import setups
from tests.trainers.formats import LINEAR, assert_same_bits, saved, values

COMMIT = "1" * 40
PROGRAM = """
import sys
from safetensors.torch import load_file, save_file
from kuberefit.trainer.formats import quantized
save_file(quantized(load_file(sys.argv[1]), "org/tiny"), sys.argv[1] + ".made")
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(self.path.partition("?")[0])
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name, body = path.rpartition("/")[2], b""
        listing = [
            {"type": "file", "path": n, "size": len(b), "oid": "0"} for n, b in files.items()
        ]
        if "/resolve/" in path:
            first, last = re.findall(r"\d+", self.headers.get("Range", "")) or (0, len(files[name]))
            body = files[name][int(first) : int(last) + 1]
        elif "/tree/" in path or "/paths-info/" in path:
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        self.server.requests.append((path, 0 if self.command == "HEAD" else len(body)))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def test_only_the_headers_and_scales_of_one_commit_are_fetched(tmp_path):
    weights = {LINEAR: values(512, 512)}
    scale = {LINEAR.replace("weight", "input_scale"): torch.tensor(0.3)}
    expected = quantized(weights | scale, setups.NVFP4)
    folder = saved(tmp_path / "tiny", expected, setups.NVFP4)
    save_file(weights, tmp_path / "weights")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.requests = {path.name: path.read_bytes() for path in folder.iterdir()}, []
        threading.Thread(target=hub.serve_forever).start()
        own = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        own |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
        }
        try:
            subprocess.run(
                [sys.executable, "-c", PROGRAM, tmp_path / "weights"],
                env=own | {"no_proxy": "*"},
                check=True,
            )
        finally:
            hub.shutdown()
    assert_same_bits(load_file(tmp_path / "weights.made"), expected)
    reads = [(path, size) for path, size in hub.requests if "/resolve/" in path]
    assert all(COMMIT in path for path, _ in reads)
    assert sum(size for _, size in reads) < 2000
