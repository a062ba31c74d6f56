"""Input that shares its pipe with other readers."""

import os

import pytest

from skerry.api.client.input import Input


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    yield reading, writing
    os.close(reading)
    os.close(writing)


def test_no_byte_is_lost_when_two_have_peeked_at_the_same(pipe):
    reading, writing = pipe
    first, second = Input(reading), Input(reading)
    os.write(writing, b"a")
    first.read()
    second.read()
    os.write(writing, b"b")
    first.confirm(1, True)
    second.confirm(1, True)
    assert (first.kept, second.kept) == (b"a", b"ab")


def test_a_pipe_that_another_has_emptied_has_not_ended(pipe):
    source = Input(pipe[0])
    source.read()
    assert (source.kept, source.has_ended, source.is_ours) == (b"", False, True)
