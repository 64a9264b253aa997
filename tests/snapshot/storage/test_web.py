"""Snapshots on web servers that stall, compress or lie behind a proxy. All of them listen on 127.0.0.1."""

import contextlib
import gzip
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec.config
import pytest
from snapshots import case, changed, normal, write

from numdiff import NumdiffError, compare
from numdiff.snapshot.storage import connection

VALUES = normal(40_000)  # Its file is longer than the first block.


class Handler(BaseHTTPRequestHandler):
    """Serves a folder. As a proxy it answers from the same folder, and refuses to open a tunnel."""

    def do_GET(self):
        server, file = self.server, self.server.root / unquote(urlsplit(self.path).path).lstrip("/")
        server.asked.append(f"{self.command} {self.path}")
        if server.stalls and file.suffix == ".safetensors":
            server.stalls -= 1
            self.rfile.read()  # Until the client gives up.
            return
        if not file.is_file():
            self.send_error(404)
            return
        data, status = file.read_bytes(), 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        packs = server.manner == "always gzip" or (
            server.manner == "gzip" and "gzip" in self.headers.get("Accept-Encoding", "")
        )
        if packs:
            data = gzip.compress(data, 1)
        elif wanted and server.manner != "no ranges":
            data, status = data[int(wanted[1]) : int(wanted[2]) + 1], 206
            server.ranges += 1
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if packs:
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def do_CONNECT(self):
        self.server.asked.append(f"CONNECT {self.path}")
        self.send_error(407)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(root=root, asked=[], stalls=0, ranges=0, manner="plain")
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_PAUSES", (0, 0, 0))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    write(tmp_path / "old", case({"eager": {"output": VALUES}}))
    write(tmp_path / "wrong", case({"eager": {"output": changed(VALUES, -1, 99)}}))
    with serving(tmp_path) as server:
        yield server


@pytest.mark.parametrize("manner", ["plain", "gzip", "always gzip", "no ranges"])
def test_every_byte_arrives_however_the_server_sends_it(web, manner):
    web.manner = manner
    assert compare(f"http://{web.address}/old", web.root / "old").counts == {"identical": 1}
    assert compare(f"http://{web.address}/old", web.root / "wrong").counts == {"values": 1}
    assert (web.ranges > 0) == (manner in ("plain", "gzip"))


def test_a_timeout_is_retried_and_then_is_an_error_and_no_finding(web, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"timeout": 0.25})
    web.stalls = 2  # The first attempt's HEAD and GET.
    assert compare(f"http://{web.address}/old", web.root / "old").counts == {"identical": 1}
    web.stalls = 99
    with pytest.raises(NumdiffError, match="safetensors in 4 attempts: TimeoutError"):
        compare(f"http://{web.address}/old", web.root / "old")


def test_a_file_that_is_not_there_is_corrupt(web):
    next((web.root / "wrong").rglob("*.safetensors")).unlink()
    assert compare(web.root / "old", f"http://{web.address}/wrong").counts == {"corrupt": 1}


def test_the_proxy_variables_are_honoured(web, monkeypatch):
    with serving(web.root) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://user:hunter22@{proxy.address}")
        assert compare(f"http://{web.address}/old", web.root / "old").status == 0
        with pytest.raises(NumdiffError, match="407") as caught:
            compare(f"https://{web.address}/old", web.root / "old")
        assert "hunter22" not in str(caught.value)
        assert f"CONNECT {web.address}" in proxy.asked and not web.asked

        proxy.asked.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert compare(f"http://{web.address}/old", web.root / "old").status == 0
        assert web.asked and not proxy.asked
