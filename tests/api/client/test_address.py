import os
import stat
import tempfile
from pathlib import Path

import pytest

from skerry.api.client.address import Address, AddressError, default_socket, resolve, runtime_dir
from tests import needs

pytestmark = pytest.mark.usefixtures("no_outside_daemon")


@pytest.fixture
def tmp_path():
    """Short enough for sockets, wherever pytest keeps its own."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def test_the_runtime_directory_is_made_private(tmp_path):
    assert default_socket() == tmp_path / "skerry" / "skerry.sock"
    assert stat.S_IMODE(runtime_dir().stat().st_mode) == 0o700


@pytest.mark.parametrize("value", ["", "relative", "/no/such/directory"])
def test_an_unusable_variable_means_a_directory_in_tmp(monkeypatch, value):
    monkeypatch.setenv("XDG_RUNTIME_DIR", value)
    # Stopping here keeps the test out of the directory that a real daemon may be using.
    monkeypatch.setattr(Path, "mkdir", lambda *_, **__: os.stat(""))  # noqa: PTH116
    with pytest.raises(AddressError, match=f"cannot make /tmp/skerry-{os.geteuid()}:"):
        runtime_dir()


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_directory_that_others_can_write_is_not_trusted(mode):
    runtime_dir().chmod(mode)
    with pytest.raises(AddressError, match="cannot be trusted"):
        default_socket()


def test_another_users_directory_is_not_trusted():
    needs.root()
    os.chown(runtime_dir(), 54321, -1)
    with pytest.raises(AddressError, match="cannot be trusted"):
        default_socket()


def test_a_link_is_not_trusted(tmp_path):
    (tmp_path / "elsewhere").mkdir(mode=0o700)
    (tmp_path / "skerry").symlink_to("elsewhere")
    with pytest.raises(AddressError, match="cannot be trusted"):
        default_socket()


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("http://head:8750/", Address("http", "", "head", 8750)),
        ("https://head/skerry/", Address("https", "/skerry", "head", 443)),
        (" http://[::1]:1\r\n", Address("http", "", "::1", 1)),
        ("unix:/run/a b.sock", Address("unix", "/run/a b.sock")),
        ("unix:///run/s", Address("unix", "/run/s")),
    ],
)
def test_urls_are_read(url, address):
    assert resolve(url) == address
    assert resolve(str(address)) == address


@pytest.mark.parametrize(
    "url",
    [
        "head:8750",
        "ftp://head",
        "http://",
        "http://head:port",
        "http://a..b",
        "http://a b",
        "unix:",
    ],
)
def test_a_bad_url_is_refused_with_the_forms_that_work(url):
    with pytest.raises(AddressError, match="write http://HOST:PORT, https://HOST:PORT or unix:"):
        resolve(url)


def test_a_token_read_from_a_file_loses_its_line_end_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("SKERRY_TOKEN", "secret\r\n")
    address = resolve("http://head")
    assert address.token == "secret"
    assert "secret" not in f"{address} {address!r}"


def test_a_token_cannot_add_a_header():
    with pytest.raises(AddressError, match="SKERRY_TOKEN"):
        resolve("http://head", "a\r\nHost: b")
