"""Every message and every field of a launch survives the wire. What cannot be true is refused."""

import itertools
import os
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass

import msgspec
import orjson
import pytest
from msgspec.structs import fields, replace

from skerry.jobspec.parser import parse
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.link import Message, ProtocolError, encode, read_frame
from skerry.scheduler.model.events import (
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartKey,
    PartStarted,
    Report,
    Usage,
)
from skerry.scheduler.model.parts import Host, NodeLaunch, NodeStatus
from tests.scheduler.node.rig import grant, machine

KEY = PartKey(2**63 + 7, 1, 2)
HARDWARE = protocol.Hardware({"cpus": "0"}, True, True, "boot", {}, ["ssd"], "view", {"pool": 1})
_numbers = itertools.cycle(range(1, 60))


def example(kind):
    """A value of that type, in which no field has its default."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    plain = {int: next(_numbers), float: 1.5, str: "text", bool: True, msgspec.Raw: encode([1])}
    if kind in (known := plain | {protocol.Hardware: HARDWARE, types.NoneType: None}):
        return known[kind]
    if origin in (typing.Union, types.UnionType):
        return example(arguments[0])
    if origin is typing.Literal:
        return arguments[-1]
    if origin in (tuple, list, Sequence):
        items = [example(each) for each in arguments if each is not ...]
        return tuple(items) if origin is tuple else items * 3
    if origin in (dict, Mapping):
        return {example(arguments[0]): example(arguments[1])}
    hints = typing.get_type_hints(kind)
    fields = (
        hints if is_dataclass(kind) else getattr(kind, "_fields", None) or kind.__struct_fields__
    )
    return kind(**{name: example(hints[name]) for name in fields})


def messages_of(union):
    for kind in typing.get_args(union):
        if typing.get_origin(kind) is protocol.Ask:
            yield from (
                protocol.Ask(1, example(one)) for one in typing.get_args(protocol.AnyRequest)
            )
        else:
            yield example(kind)


SENT = [(protocol.FROM_HUB, each) for each in messages_of(protocol.HubMessage)]
SENT += [(protocol.FROM_AGENT, each) for each in messages_of(protocol.AgentMessage)]


def through(decoder, message):
    ((read, payload),) = read_frame(bytes(encode([message])) + b"\npay\nload", decoder)
    assert payload == b"pay\nload"
    return read


@pytest.mark.parametrize(("decoder", "message"), SENT, ids=lambda each: type(each).__name__)
def test_a_message_arrives_as_it_was_sent(decoder, message):
    assert through(decoder, message) == message


def test_every_kind_of_message_and_of_report_can_be_received():
    declared = [each for each in vars(protocol).values() if isinstance(each, type)]
    leaves = {each for each in declared if issubclass(each, Message) and not each.__subclasses__()}
    assert leaves == {type(each) for _, m in SENT for each in (m, getattr(m, "request", m))}
    for kind in typing.get_args(Report):
        report = example(kind)
        assert (
            through(protocol.FROM_AGENT, protocol.Reported.of(report, 9)).received_at(9) == report
        )


@pytest.mark.parametrize("kind", typing.get_args(protocol.AnyRequest))
def test_an_answer_arrives_as_its_request_returned_it(kind):
    answer = example(typing.get_type_hints(kind.run)["return"])
    assert example(kind).read_answer(encode(answer)) == answer
    with pytest.raises(ProtocolError, match="its answer is not valid"):
        example(kind).read_answer(encode({"not": "that"}))


@pytest.mark.parametrize("field", NodeLaunch.__struct_fields__)
def test_a_field_of_a_launch_reaches_the_agent(field):
    jobspec = parse({"command": ["true"]})
    given = {
        "jobspec": jobspec._replace(duration=12.5),
        "host": Host("n1", machine()),
        "uid": os.geteuid(),
        "grant": grant(1 << 8191, (1, 2), gpu_shares=((1, 1 << 40),), pools=(("ssd", 1),)),
    }
    hints = typing.get_type_hints(NodeLaunch)
    launch = NodeLaunch(**{name: example(hints[name]) for name in hints.keys() - given}, **given)
    packed, document = protocol.pack_launch(launch, "digest"), orjson.dumps(jobspec.document)
    arrived = protocol.unpack_launch(packed, document, {"digest": launch.host})
    defaults = {each.name: each.default for each in fields(NodeLaunch)}
    assert getattr(arrived, field) == getattr(launch, field) != defaults[field]
    with pytest.raises(protocol.StaleGrantError):
        protocol.unpack_launch(packed, document, {"another": launch.host})


@pytest.mark.parametrize(
    "line",
    [
        b'[["stpo", [1, 1, 1], [15, 0]]]',
        b'[["stop", [1, 1], [15, 0]]]',
        b'[["credit", -1]]',
        b"[" * 9999,
    ],
    ids=["unknown", "short", "negative", "deep"],
)
def test_an_agent_checks_what_the_hub_says(line):
    with pytest.raises(ProtocolError):
        read_frame(line + b"\n", protocol.FROM_HUB)


@pytest.mark.parametrize(
    "report",
    [
        PartEnded(KEY, 0, 100),
        PartEnded(KEY, 0, 1 << 16),
        PartEnded(KEY, 0, 0, usage=Usage(-1, 0)),
        PartEnded(KEY, 0, 0, usage=Usage(0, 1 << 63)),
        PartEnded(KEY, 0, 0, spooled=(1,)),
        PartFailed(KEY, 0, "no such kind!", "note"),
        PartFailed(KEY, 0, "exec", "note", (-1,)),
        PartAtBarrier(KEY, -3, {}, 2),
        PartStarted(KEY, 0, {"web": 1 << 16}),
        PartStarted(KEY, 0, {"\x1b[2J": 10240}),
        PartAtBarrier(KEY, 0, {}, 0),
        *(PartAtBarrier(KEY, 0, {"status": said}, 0) for said in ("x", "-1", "100", "9" * 5000)),
    ],
)
def test_a_report_that_cannot_be_true_is_refused(report):
    with pytest.raises(ProtocolError):
        through(protocol.FROM_AGENT, protocol.Reported.of(report, 0)).received_at(0)


def test_a_report_is_dated_by_its_age_whatever_the_nodes_clock_says():
    for at, expected in (40, 990), (50, 1000), (99, 1000), (-1e300, 0):
        assert protocol.Reported.of(PartStarted(KEY, at), 50).received_at(1000).at == expected


def test_long_texts_are_cut_short():
    long, end = "x" * 10_000, PartEnded(KEY, 0, 0)
    sent = protocol.Reported.of(replace(end, notes=(long,) * 100), 0)
    assert sent.received_at(0).notes == ("x" * 4096,) * 64
    sent = protocol.Status(NodeStatus())
    sent.status = NodeStatus(long, (), {"gpu": long}, {"gpu": long}, [long])
    assert len(encode(through(protocol.FROM_AGENT, sent))) < 5 * 4096
