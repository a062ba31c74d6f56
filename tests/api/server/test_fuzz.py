"""The parsers beyond a jobspec's raise only our own errors. tests/jobspec fuzzes that one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.api.client import address
from skerry.api.server import bodies, browsers
from skerry.api.server.bodies import DrainRequest, TokenRequest
from skerry.jobspec import SkerryError
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.simulation.files import read_trace
from tests.daemon import EXAMPLES

MODELS = [bodies.FitRequest, bodies.JobUpdate, bodies.WaitRequest, DrainRequest, TokenRequest]
KEYS = [*sorted({key for model in MODELS for key in model.model_fields}), "command"]
WORDS = st.sampled_from(["admin", "ada", "1d", "1e999d", "nand", "-1s"]) | st.text()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=5,
)
URL_PIECES = ["http://", "https://", "unix:", *"[]:@%./\0 é", "::1", "a", "80", "99999", "v1."]
DAMAGE = [*b'0 9 - " < > / [ { : , . ; e 0x null'.split(), b"", b"\n", b"\0", b"\xff", b"9" * 30]
FILES = {
    "topologies/gpu-node.xml": load_cluster,
    "topologies/mig-node.json": load_cluster,
    "traces/morning.swf": lambda path: read_trace(path, None, None),
}


def refuses_in_words(read, given):
    try:
        read(given)
    except SkerryError as error:
        assert str(error).encode(), "a refusal can be sent"


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_request_bodies(fields):
    for read in bodies.read_bulk, bodies.read_fit, bodies.read_reaped:
        refuses_in_words(read, json.dumps(fields).encode())
    for model in MODELS:
        user = {"user": "ada"} if model is TokenRequest else {}
        refuses_in_words(model.read, json.dumps(user | fields).encode())


@given(st.lists(st.sampled_from(URL_PIECES), min_size=1).map("".join))
def test_addresses_and_host_headers(text):
    refuses_in_words(address.resolve, f"http://{text}")
    headers = {b"host": text.encode()}
    assert not browsers.is_direct_and_local("192.0.2.1", headers)
    assert browsers.is_direct_and_local("127.0.0.1", headers) <= ("::1" in text)


@pytest.mark.parametrize("name", FILES)
@given(edits=st.lists(st.tuples(st.integers(0, 1 << 16), st.sampled_from(DAMAGE)), max_size=3))
def test_damaged_files(tmp_path_factory, name, edits):
    data = bytearray((EXAMPLES / name).read_bytes())
    for at, piece in edits:
        data[at % len(data) : at % len(data) + 1] = piece
    path = tmp_path_factory.getbasetemp() / name.replace("/", "-")
    path.write_bytes(data)
    refuses_in_words(FILES[name], path)
