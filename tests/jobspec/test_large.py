"""Read in sections, a document gives what it gives when it is read whole."""

import json
import random

import pytest

from skerry.jobspec import JobspecError, document, large, limits, punctuation

STRINGS = ["", "a", "b", "items", ",", '"', "\\", '\\"', "[{", "]},", '":"', ":", "é", "\\u003a"]
DAMAGE = [*',"\\[]{}: \n', "", ",,", "[]", '"a":1,', '"\\u0061":[],', "\\u003a", "\ufeff", "1e999"]


@pytest.fixture(autouse=True)
def in_sections(monkeypatch):
    monkeypatch.setattr(limits, "YAML_BYTES", 0)
    monkeypatch.setattr(punctuation, "_WINDOW_BYTES", 8)


def tree(chance, depth):
    if depth == 0 or chance.random() < 0.2:
        return chance.choice([*STRINGS, 0, 1.5, None, True, [], {}])
    if chance.random() < 0.5:
        return [tree(chance, depth - 1) for _ in range(chance.randrange(4))]
    return {key: tree(chance, depth - 1) for key in chance.sample(STRINGS, chance.randrange(4))}


def read(text, most=1000):
    return large.read(text, most, "items", repr)


def read_whole(text):
    whole = document.read(text)
    if isinstance(whole, dict) and isinstance(whole.get("items"), list):
        whole["items"] = list(map(repr, whole["items"]))
    return whole


def outcome(read, text):
    try:
        return repr(read(text))
    except JobspecError as error:
        return error.faults


@pytest.mark.parametrize("window", [2, 5, 16, 60])
def test_any_text_gives_the_same_data_or_the_same_fault(window, monkeypatch, rounds=500):
    monkeypatch.setattr(punctuation, "_WINDOW_BYTES", window)
    chance = random.Random(window)
    for _ in range(rounds):
        items = [tree(chance, 3) for _ in range(3)]
        value = chance.choice([tree(chance, 4), {"a": tree(chance, 2), "items": items, "b": 1}])
        text = json.dumps(value, indent=chance.choice([None, 1]))
        for _ in range(chance.choice([0, 1, 1, 2])):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(DAMAGE) + text[at + chance.randrange(2) :]
        assert outcome(read, text.encode()) == outcome(read_whole, text.encode()), text


@pytest.mark.parametrize("innermost", ["1", "[]", "{}", '{"a":1,"a":2}'])
@pytest.mark.parametrize("depth", [63, 64, 65, 2000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ("[1,", ",1]"), ('{"a":', ',"b":1}')])
def test_the_limit_on_nesting_is_the_same(innermost, depth, opening, closing):
    text = (opening * depth + innermost + closing * depth).encode()
    assert outcome(read, text) == outcome(read_whole, text)


@pytest.mark.parametrize("item", ["1", "[]", "[1]", '{"a":{}}', '"[,"'])
def test_the_limit_on_values_is_the_same(item, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_VALUES", 30)
    for count in range(12, 32):
        text = f'{{"items":[{",".join([item] * count)}]}}'.encode()
        assert outcome(read, text) == outcome(read_whole, text)


@pytest.mark.parametrize("repeat", ['"a":2', '"\\u0061":2', '"c":{"d":1,"d":1}'])
def test_a_repeated_key_is_found_however_far_from_the_first(repeat):
    text = f'{{"items":[1,2,{{"a":1,"b":{[0] * 20},{repeat}}}]}}'.encode()
    assert outcome(read, text) == outcome(read_whole, text)
    assert outcome(read, text)[0].pointer.startswith("/items/2/")


def test_what_is_too_large_to_be_valid_is_cut_short_and_the_rest_is_kept():
    many = [0] * 500
    given = {"a": many, "items": [[0] * 10, {"b": [many]}, 1, *many], "c": [0] * 10}

    found = large.read(json.dumps(given).encode(), 10, "items", lambda item: item)

    first, second, third = found["items"][:3]
    assert (first, third, found["c"]) == ([0] * 10, 1, [0] * 10)
    assert all(10 < len(each) < 20 for each in (found["a"], second["b"][0], found["items"]))
    assert 40 < len(read(json.dumps(many).encode(), 10)) < 50
