"""Files as people save and type them."""

import copy
import datetime
import json
import pickle
import random

import pytest

from skerry.jobspec import Jobspec, JobspecError, document, limits, load, parse
from skerry.jobspec.document import read
from tests import needs
from tests.jobspec.documents import jobspec, only_fault

EXAMPLES = sorted((needs.ROOT / "examples" / "jobspecs").iterdir())


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_reads_the_same_however_it_was_saved(path):
    text = path.read_text()
    spec = load(text, strict_v1=True)
    assert spec.warnings == spec.unsupported == ()
    for saved in ("\ufeff" + text, text.replace("\n", "\r\n"), f"---\n{text}---\n"):
        assert load(saved) == load(saved.encode()) == spec


def yaml_jobspec(count="1", duration="60", environment="{}"):
    return f"""
        version: 1
        resources: [{{type: slot, count: {count}, label: a, with: [{{type: core, count: 1}}]}}]
        tasks: [{{command: [app], slot: a, count: {{per_slot: 1}}}}]
        attributes:
          system:
            duration: {duration}
            environment: {environment}
    """


def test_an_exponent_is_a_number_in_yaml_as_in_json():
    spec = load(yaml_jobspec(count="1e1", duration="1e3"))
    assert spec.duration == 1000
    assert repr(spec.request.resources[0].count.min) == "10"


def test_a_clock_time_is_not_taken_for_seconds():
    fault = only_fault(yaml_jobspec(duration="12:00:00"), load)
    assert fault.pointer == "/attributes/system/duration"
    assert "'12:00:00'" in fault.message


def test_true_is_not_a_count():
    assert only_fault(yaml_jobspec(count="true"), load).pointer == "/resources/0/count"


@pytest.mark.parametrize(
    "text", ["no", "on", "010", "12:00:00", "2024-01-02", "1_000", ".nan", ".inf", "1e999", "="]
)
def test_what_older_yaml_would_change_is_kept_as_written(text):
    spec = load(f"command: [echo, {text}]\nenvironment:\n  A: {text}")
    assert (spec.tasks[0].command[1], spec.environment["A"]) == (text, text)


@pytest.mark.parametrize("text", ["4", "1.10", "1e3", "true"])
def test_an_unquoted_number_or_boolean_is_refused_alike_in_yaml_and_json(text):
    as_yaml = only_fault(f"command: [app]\nenvironment: {{A: {text}}}", load)
    as_json = only_fault(f'{{"command": ["app"], "environment": {{"A": {text}}}}}', load)
    assert as_yaml == as_json
    assert as_yaml.pointer == "/environment/A"
    assert "put it in quotes" in as_yaml.message


def test_keys_are_text_as_written():
    assert read("{1.10: a, true: b, null: c}") == {"1.10": "a", "true": "b", "null": "c"}


def test_anchors_and_merge_keys_work():
    merged = read("a: &base {x: 1, y: 2}\nb: {y: !!str 3, <<: *base}")["b"]
    assert merged == {"x": 1, "y": "3"}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
)
UNREADABLE = {
    "empty": (b" \n# nothing\n", "empty"),
    "repeated YAML key": ("a: {b: 1, b: 2}", "/a/b: the key 'b' is given twice"),
    "repeated JSON key": ('{"a": [{"b": 1, "b": 2}]}', "/a/0/b: the key 'b' is given twice"),
    "repeat beside an escaped colon": (r'{"b": 1, "b": "\u003a"}', "given twice"),
    "repeat after a BOM": ('\ufeff{"b": 1, "b": 2}', "given twice"),
    "two documents": ("a: 1\n---\nb: 2", "found 2"),
    "binary": ("a: !!binary aGk=", "/a: JSON cannot hold"),
    "python tag": ("a: !!python/name:os.getcwd ''", "/a: JSON cannot hold"),
    "bare template": ("a: {{id}}", "in quotes"),
    "bare glob": ("a: *.txt", "quote it"),
    "self reference": ("a: &a [*a]", "no anchor"),
    "alias bomb": (ALIAS_BOMB, "limit"),
    "long aliased text": (f"a: &a {'x' * 20000}\nb: [{'*a,' * 1000}]", "limit"),
    "deep JSON": ("[" * 100 + "]" * 100, "nested deeper"),
    "very deep JSON": ("[" * 100_000 + "]" * 100_000, "nested deeper"),
    "deep YAML": ("a: " + "[" * 100 + "]" * 100, "nested deeper"),
    "large": (b" " * (limits.DOCUMENT_BYTES + 1), "limit of 16 MB"),
    "large YAML": ("a: " + "x" * limits.YAML_BYTES, "use JSON"),
    "UTF-16": ("a: 1".encode("utf-16"), "save it as UTF-8"),
    "lone surrogate": (r'{"a": "\ud800"}', "surrogate"),
    "cut-off JSON": ('{"a": [1,\n', "not valid JSON"),
    "JSON comment": ('// hello\n{\n"a": 1}', "JSON has no comments"),
    "Markdown fence": ("```yaml\na: 1\n```", "remove the ``` lines"),
    "line break in a JSON string": ('{"a": "cd x\nls"}', "not valid JSON"),
    "tab": ("a:\n\tb: 1", "line 2 has a tab"),
    "no-break space": ("a:\xa01\nb: 2", "line 1 has a no-break space"),
    "many directives": ("%TAG !a! b\n" * 100 + "---\na", "directives"),
    "many values": ("[" + "{}," * limits.DOCUMENT_VALUES + "1", "limit of 2000000 values"),
    "bad escape": (r'a: "\UFFFFFFFF"', "not valid YAML"),
    "unknown version": ("%YAML 1.9\n---\na: 1", "not valid YAML"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_document_is_refused_with_its_cause(case):
    text, cause = UNREADABLE[case]
    assert cause in str(only_fault(text, read))


def test_punctuation_in_json_strings_is_not_counted_as_values():
    value = ["\\", '"', ",[{" * limits.DOCUMENT_VALUES, '\\",']
    assert read(json.dumps(value)) == value


def test_colons_and_escapes_in_json_strings_are_no_repeated_keys():
    text = r'{"a": "x:\u003a\u003c", "b": {"a": "\\u0000"}}'
    assert read(text) == json.loads(text)


@pytest.mark.parametrize(
    "value", [float("nan"), 2**70, b"x", {1: 2}, "\udc80", datetime.date(2024, 1, 2), {"a"}]
)
def test_data_that_json_cannot_hold_is_refused_where_it_stands(value):
    assert only_fault(jobspec(extra=value)).pointer == "/attributes/system/extra"


def test_data_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    assert "limit" in only_fault(jobspec(extra=loop)).message


def test_a_tuple_is_a_list():
    assert parse({"command": ("a", "b")}) == parse({"command": ["a", "b"]})


@pytest.mark.parametrize("window", [2, 3, 7, 1000])
def test_punctuation_tells_the_number_of_values_exactly(window, monkeypatch):
    monkeypatch.setattr(document, "_WINDOW_BYTES", window)
    chance, strings = random.Random(window), ["", ",", '"', "\\", '\\"', "[]", "{", "é"]

    def tree(depth):
        if depth == 0 or chance.random() < 0.2:
            return chance.choice([*strings, 0, None, [], {}])
        members = {key: tree(depth - 1) for key in chance.sample(strings, chance.randrange(4))}
        return chance.choice([members, list(members.values())])

    for _ in range(200):
        value = tree(4)
        text = json.dumps(value, indent=chance.choice([None, 1])).replace("{}", "{  }").encode()
        values = len(list(document.walk(value)))
        document.check_unread(text + b"  ", values)
        with pytest.raises(JobspecError, match="limit"):
            document.check_unread(text, values - 1)


@pytest.mark.parametrize(
    "copied",
    [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), Jobspec._replace],
)
def test_a_copy_of_a_jobspec_has_its_document(copied):
    original = parse(written := jobspec())
    twin = copied(original)
    assert (type(twin), twin, twin.document) == (Jobspec, original, written)
