"""A download stays in its directory, whatever a daemon sends and whatever lies there already."""

import json
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from skerry.api import Client, SkerryError

JOB = "f2B7xYz"


@pytest.fixture
def fetch(tmp_path):
    """Fetches into `tmp_path / "in"` from a server that lists those paths, each with "new"."""
    listed = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            size, paths = sum(file["size"] for file in listed), [file["path"] for file in listed]
            reply = json.dumps({"files": listed, "size": size, "attempt": 1, "warnings": []})
            if path := self.path.partition("/files/")[2].partition("?")[0]:
                reply = "new" * len(paths[paths.index(path) :])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply.encode())

        def log_message(self, *_):
            pass

    def fetch(*paths, size=3):
        listed[:] = [{"path": path, "size": size, "mode": 0o6755, "mtime": 1e9} for path in paths]
        return Client(f"http://127.0.0.1:{server.server_port}", "token").fetch(JOB, tmp_path / "in")

    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/file").write_text("old")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield fetch
        server.shutdown()
    outside = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert (outside, len(list(tmp_path.iterdir()))) == ({"file": "old"}, 2)


@pytest.mark.parametrize(
    "path", ["../out/file", "{}/out/file", "a/../../x", "..", "", "a\0b", "a/"]
)
def test_a_path_that_is_not_plain_is_refused_and_the_others_arrive(fetch, tmp_path, path):
    with pytest.raises(SkerryError, match="no plain relative path"):
        fetch(path.format(tmp_path), "good")

    assert [each.name for each in (tmp_path / "in").iterdir()] == ["good"]


def test_a_link_in_the_place_of_a_directory_is_not_followed(fetch, tmp_path):
    (tmp_path / "in/link").symlink_to(tmp_path / "out")

    with pytest.raises(SkerryError, match=r"'link/file' \(a link or a file is in the place"):
        fetch("link/file", "link/deeper/file")


def test_a_link_in_the_place_of_a_file_is_replaced(fetch, tmp_path):
    (tmp_path / "in/soft").symlink_to(tmp_path / "out/file")
    (tmp_path / "in/hard").hardlink_to(tmp_path / "out/file")

    for path in fetch("soft", "hard"):
        assert (path.read_text(), path.is_symlink(), path.stat().st_mtime) == ("new", False, 1e9)
        assert not path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID)


@pytest.mark.parametrize("size", [2, 4])
def test_a_file_that_does_not_arrive_whole_leaves_the_old_one(fetch, tmp_path, size):
    (tmp_path / "in/file").write_text("old")

    with pytest.raises(SkerryError, match="another size"):
        fetch("file", size=size)

    assert [each.read_text() for each in (tmp_path / "in").iterdir()] == ["old"]
