"""A job's attributes in its row."""

import re
from pathlib import Path

import orjson

from skerry.jobspec.model import Retry
from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, JobAttributes, SharedFile
from skerry.scheduler.store import codec
from skerry.scheduler.store.codec import decode_attributes, encode_attributes

# A new attribute must be given a value here, and so must be stored.
UNUSUAL = JobAttributes(
    user="ada",
    parent=7,
    queue="long",
    nested=True,
    depends=True,
    retry=Retry(3, ("timeout",), 0.5),
    preemptible_after=0,
    submission_id=9,
    max_running=2,
    together="same-node",
    grace=60,
    waits=True,
    shared_files=(SharedFile("stdout", 9, 4),),
    on_end_of=5,
)


def decoded(attributes, terms):
    return decode_attributes(*attributes[:3], terms)


def test_every_attribute_comes_back_as_it_was_stored():
    for name, value in UNUSUAL._asdict().items():
        attributes = PLAIN_ATTRIBUTES._replace(**{name: value})

        assert attributes != PLAIN_ATTRIBUTES
        assert decoded(attributes, encode_attributes(attributes)) == attributes


def test_the_stored_keys_stay_what_they_are_whatever_the_fields_are_called():
    assert encode_attributes(PLAIN_ATTRIBUTES) is None
    assert orjson.loads(encode_attributes(UNUSUAL)) == {
        "nested": True,
        "depends": True,
        "retry": [3, ["timeout"], 0.5],
        "preemptible_after": 0,
        "call": 9,
        "max_running": 2,
        "together": "same-node",
        "grace": 60,
        "waits": True,
        "on_end_of": 5,
        "shared_files": [["stdout", 9, 4]],
    }


def test_a_retry_of_format_2_gets_the_usual_delay():
    stored = decoded(PLAIN_ATTRIBUTES, b'{"retry":[2,["failure"]]}')

    assert stored.retry == Retry(2, ("failure",), 1.0)


def test_no_statement_numbers_its_placeholders():
    """Python 3.12 warns at each before 3.12.4, and Ubuntu 24.04 has 3.12.3."""
    sources = Path(codec.__file__).parent.rglob("*.py")
    lines = (line.partition("#")[0] for path in sources for line in path.read_text().splitlines())
    assert [line for line in lines if re.search(r"\?\d", line)] == []
