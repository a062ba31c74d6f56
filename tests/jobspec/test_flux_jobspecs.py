"""Jobspecs from Flux's RFCs, test suites and command line."""

import csv
import json

import pytest
from jsonschema import Draft202012Validator

from skerry.jobspec import JobspecError, build, load, parse, requires, schema
from tests import needs

# Words in the data's own account of a fault, and what our pointer must then hold.
PLACES = {
    "task count": "/tasks/0/count",
    "per_resource": "/tasks/0/count/per_resource",
    "command": "/tasks/0/command",
    "task has no": "/tasks/0/",
    "a task is": "/tasks/0",
    "tasks": "/tasks",
    "duration": "/attributes/system/duration",
    "version": "/version",
    "propert": "/constraints/properties",
    "constraints": "/constraints",
    "dependenc": "/dependencies",
    "attributes": "/attributes",
    "count": "/count",
    "operator": "/count",
    "exclusive": "/exclusive",
    "label": "/label",
    "with of": "/with",
    "type": "/type",
    "unit": "/unit",
    "resource id": "/id",
    "resource": "/resources",
}


def index_row(path):
    with needs.shared("jobspecs/index.tsv").open() as index:
        rows = {row["file"]: row for row in csv.DictReader(index, delimiter="\t")}
    return rows[f"{path.parent.name}/{path.name}"]


@pytest.mark.parametrize(
    "path", needs.each_shared("jobspecs/valid/*") + needs.each_shared("flux-cli/*.json")
)
def test_a_valid_jobspec_is_accepted_and_reads_the_same_once_stored(path):
    spec = load(path.read_bytes())
    assert load(json.dumps(spec.document)) == parse(spec.document) == spec
    assert Draft202012Validator(schema()).is_valid(spec.document)


@pytest.mark.parametrize("path", needs.each_shared("jobspecs/invalid/*"))
def test_an_invalid_jobspec_is_refused_at_the_faulty_field(path):
    with pytest.raises(JobspecError) as refusal:
        load(path.read_bytes())
    reason = index_row(path)["reason"]
    if "YAML" in reason:
        assert "not valid YAML" in str(refusal.value)
    else:
        place = next(place for words, place in PLACES.items() if words in reason)
        assert any(place in fault.pointer for fault in refusal.value.faults), reason


@pytest.mark.parametrize("path", needs.each_shared("jobspecs/valid/*"))
def test_strict_v1_agrees_with_rfc_25(path):
    if index_row(path)["v1"] == "yes":
        assert load(path.read_bytes(), strict_v1=True).document["version"] == 1
    else:
        with pytest.raises(JobspecError, match="not strict V1"):
            load(path.read_bytes(), strict_v1=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("default", {}),
        ("n2_c8", {"tasks": 2, "cores": 8}),
        ("n4_c2_g1", {"tasks": 4, "cores": 2, "gpus": 1}),
        ("n1_c20_g4_node", {"nodes": 1, "tasks": 1, "cores": 20, "gpus": 4}),
        ("N1", {"nodes": 1}),
        ("N2_n8", {"nodes": 2, "tasks": 8}),
        ("N2_n3_uneven", {"nodes": 2, "tasks": 3}),
        ("exclusive", {"nodes": 2, "tasks": 2, "exclusive": True}),
        ("time_limit", {"duration": 5400}),
        ("output", {"name": "hello"}),
        ("dependency", {"dependencies": [("afterok", "f2Tq7Bm")]}),
        ("requires_property", {"constraint": requires.parse("bigmem")}),
        (
            "requires_expr",
            {"nodes": 1, "constraint": requires.parse("host:node[1-4] and not slow")},
        ),
    ],
)
def test_build_writes_what_flux_writes(name, options):
    theirs = json.loads(needs.shared(f"flux-cli/{name}.json").read_text())
    system = theirs["attributes"]["system"]
    ours = build(
        theirs["tasks"][0]["command"],
        cwd=system["cwd"],
        environment=system["environment"],
        shell_options=system["shell"]["options"],
        **options,
    )
    assert ours == theirs
