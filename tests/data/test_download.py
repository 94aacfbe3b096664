import hashlib
import io
import os
import stat
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from dmharness.contracts.data import Data, DataFile, Dataset, Domain, Rows
from dmharness.data import files as module
from dmharness.data.files import MissingData, load_datasets

CONTENT = bytes(range(256)) * 600
MEMBERS = ("inner.zip", "rows.csv")


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("other", "rows")
        archive.writestr(name, content)
    return buffer.getvalue()


def nested(content):
    return zipped("inner.zip", zipped("rows.csv", content))


class Publisher(BaseHTTPRequestHandler):
    """Answers with each of the server's faults in turn, and then properly."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        server.target_existed.append(server.target.exists())
        if fault == "silent":
            time.sleep(2 * module.TIMEOUT_SECONDS)
        if fault in ("hangs up", "silent"):
            return
        self.send_response(fault if isinstance(fault, int) else 200)
        if fault != "cut, with no length":
            self.send_header("Content-Length", str(len(server.body)))
        self.end_headers()
        self.wfile.write(server.body[: len(server.body) // 2] if fault else server.body)
        if fault == "stalls":
            time.sleep(2 * module.TIMEOUT_SECONDS)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(module, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(module, "TIMEOUT_SECONDS", 0.5)
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.target, server.target_existed = tmp_path / "rows.csv", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch(server, body, faults=(), members=(), content=CONTENT, pattern=None):
    server.body, server.faults = body, list(faults)
    url = f"http://127.0.0.1:{server.server_port}/file"
    digest = hashlib.sha256(content).hexdigest()
    file = DataFile(server.target.name, digest, url, members=members, pattern=pattern)

    class Downloaded(Dataset):
        name, files = "downloaded", (file,)

        def load(self, paths):
            rows = Rows(np.zeros((2, 1)), np.arange(2))
            return Data(("a", "b"), Domain("all", rows, rows))

    load_datasets([Downloaded], server.target.parent, print)
    return server.target


@pytest.mark.parametrize("members", [(), MEMBERS])
@pytest.mark.parametrize(
    "faults",
    [(503, 429), ("cut", "hangs up"), ("cut, with no length", "stalls"), ("silent", 408)],
)
def test_passing_faults_are_outlasted(server, tmp_path, faults, members):
    path = fetch(server, nested(CONTENT) if members else CONTENT, faults, members)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], CONTENT)
    assert server.target_existed == [False] * 3


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
@pytest.mark.parametrize("members", [(), MEMBERS])
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_the_umask_decides_who_can_read_a_download(server, members, umask, mode):
    before = os.umask(umask)
    try:
        path = fetch(server, nested(CONTENT) if members else CONTENT, members=members)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize(
    ("body", "faults", "cause", "requests"),
    [
        (nested(CONTENT), [500] * 3, "500 Server Error.*3 attempts", 3),
        (nested(CONTENT), [403], "403 Client Error", 1),
        (nested(CONTENT[1:]), [], "discarded.*SHA256", 3),
        (b"<html>Sign in</html>", [], "not a zip file", 3),
        (zipped("rows.csv", CONTENT), [], "no member inner.zip", 1),
        (nested(CONTENT * 2), [], "rows.csv unpacks to over", 1),
    ],
    ids=["busy", "forbidden", "wrong member", "no archive", "other layout", "too large"],
)
def test_a_lasting_fault_leaves_nothing(
    server, tmp_path, monkeypatch, body, faults, cause, requests
):
    monkeypatch.setattr(module, "MOST_MEMBER_BYTES", len(CONTENT))
    with pytest.raises(MissingData, match=cause):
        fetch(server, body, faults, MEMBERS)
    assert (list(tmp_path.iterdir()), len(server.target_existed)) == ([], requests)


PHOTOS = {"b/1.jpg": b"one", "b-c/2.jpg": b"two", "Z/3.jpg": CONTENT}


def fetch_photos(server, photos, faults=(), root="repo/photos"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("repo/photos.py", "not wanted")
        for name, content in photos.items():
            archive.writestr(f"{root}/{name}", content)
    in_the_order_of_bytes = ("Z/3.jpg", "b-c/2.jpg", "b/1.jpg")
    lines = [f"{hashlib.sha256(PHOTOS[n]).hexdigest()}  {n}\n" for n in in_the_order_of_bytes]
    server.target = server.target.with_name("photos")
    listing = "".join(lines).encode()
    return fetch(server, buffer.getvalue(), faults, ("repo/photos",), listing, "*/*.jpg")


def test_a_folder_is_unpacked_and_then_checked_on_every_load(server, tmp_path):
    folder = fetch_photos(server, PHOTOS, ["cut"])
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {file.relative_to(folder).as_posix(): file.read_bytes() for file in files} == PHOTOS
    fetch_photos(server, PHOTOS)
    (folder / "b" / "1.jpg").write_bytes(b"another")
    with pytest.raises(MissingData, match="was left as it is"):
        fetch_photos(server, PHOTOS)
    assert server.target_existed == [False] * 2


@pytest.mark.parametrize(
    ("photos", "root", "cause"),
    [
        (PHOTOS | {"b/1.jpg": b"other"}, "repo/photos", "discarded.*SHA256"),
        (PHOTOS | {"b/4.jpg": b"one"}, "repo/photos", "discarded.*SHA256"),
        (PHOTOS | {"b/4.txt": CONTENT}, "repo/photos", "unpacks to over"),
        (PHOTOS, "repo/moved", "no folder repo/photos"),
    ],
)
def test_a_wrong_folder_leaves_nothing(server, tmp_path, monkeypatch, photos, root, cause):
    monkeypatch.setattr(module, "MOST_MEMBER_BYTES", 2 * len(CONTENT))
    with pytest.raises(MissingData, match=cause):
        fetch_photos(server, photos, root=root)
    assert not list(tmp_path.iterdir())
