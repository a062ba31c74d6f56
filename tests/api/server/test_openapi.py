"""The OpenAPI document against real replies, a fuzzer and a client's generator.

Its objects are closed for the check of replies, so that a field which no view declares is found.
"""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from jsonschema_rs import Draft202012Validator, meta

from tests.api.rig import MIG_CLUSTER, hold, token
from tests.daemon import GPU_NODE, eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in
from tests.shapes import SLEEP

pytestmark = pytest.mark.slow

SERVE_OPTIONS = [MIG_CLUSTER]
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
USE_THE_CLIENT = """
import sys
from generated import AuthenticatedClient
from generated.api.jobs import get_job, submit_job, submit_jobs
from generated.api.resources import list_resources
from generated.models import BulkRequest, ShortForm

with AuthenticatedClient(*sys.argv[1:]) as client:
    one = submit_job.sync(client=client, body=ShortForm(["true"], name="one"), tag=["generated"])
    one = get_job.sync(one.id, client=client, wait=30)
    print(one.name, one.result, *one.tags)
    many = BulkRequest(jobspec=ShortForm(["true"], name="many"), copies=3)
    ids = submit_jobs.sync(client=client, body=many).ids
    print(len(ids), get_job.sync(ids[-1], client=client).name)
    print(get_job.sync("f2", client=client).status)
    print(len(list_resources.sync(client=client).nodes))
"""


def closed(schema):
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    is_record = schema.get("type") == "object" and "properties" in schema
    shut = {"additionalProperties": False} if is_record else {}
    return shut | {key: closed(value) for key, value in schema.items()}


class Document:
    def __init__(self, daemon):
        self.whole = daemon.get("/openapi.json").json()
        named = self.whole["components"]["schemas"]
        ours = {name: closed(each) for name, each in named.items() if "Jobspec" not in name}
        self._components = {"schemas": named | ours}
        self.operations = {
            f"{method.upper()} {path}": operation
            for path, operations in self.whole["paths"].items()
            for method, operation in operations.items()
        }
        self.tried = set()

    def check(self, schema, value):
        validator = Draft202012Validator(closed(schema) | {"components": self._components})
        validator.validate(value)

    def resolved(self, piece):
        for step in piece.get("$ref", "#").split("/")[1:]:
            piece = (self.whole if step == "components" else piece)[step]
        return piece

    def ask(self, daemon, route, status, body=None, *, headers=None, at=None, **query):
        method, path = route.split()
        url = path.format(id=at, name=at, path="a")
        reply = daemon.http.request(method, url, json=body, params=query, headers=headers)
        assert reply.status_code == status, (route, reply.text)
        operation, media_type = self.operations[route], reply.headers["content-type"].split(";")[0]
        described = operation["responses"].get(str(status)) or operation["responses"]["4XX"]
        described = self.resolved(described)
        content = json.loads(reply.text) if media_type.endswith(("/json", "+json")) else reply.text
        self.check(described["content"][media_type]["schema"], content)
        assert status != 422 or content["errors"], (route, content)
        if reply.is_success:
            self.tried.add(route)
            if body:
                self.check(operation["requestBody"]["content"]["application/json"]["schema"], body)
        return content


@pytest.fixture
def document(daemon):
    return Document(daemon)


def test_every_body_and_reply_has_a_schema_and_every_body_an_example(document):
    for route, operation in document.operations.items():
        assert any(status.startswith("2") for status in operation["responses"]), route
        assert operation["description"] and re.fullmatch("[a-z_]+", operation["operationId"]), route
        for part in filter(None, (operation.get("requestBody"), *operation["responses"].values())):
            contents = document.resolved(part)["content"].values()
            assert contents, route
            for content in contents:
                assert content.get("schema") and content["schema"] != {"type": "object"}, route
                meta.validate(content["schema"])
        for content in operation.get("requestBody", {}).get("content", {}).values():
            assert document.resolved(content["schema"])["examples"], route


def test_every_example_meets_its_schema(document):
    components = document.whole["components"]
    for name, schema in components["schemas"].items():
        meta.validate(schema)
        for example in schema.get("examples", ()):
            document.check({"$ref": f"#/components/schemas/{name}"}, example)
    for response in components["responses"].values():
        for content in response["content"].values():
            document.check(content["schema"], content["example"])


def test_fields_keep_their_descriptions_also_where_a_view_inherits_them(document):
    schemas = document.whole["components"]["schemas"]

    assert schemas["Job"]["properties"]["duration"]["description"].startswith("Its time limit")
    assert schemas["Gpu"]["properties"]["minor"]["description"] == "N in /dev/nvidiaN."
    assert schemas["Reason"]["properties"]["code"]["description"].startswith("For programs")
    assert schemas["FitRequest"]["properties"]["cc"]["description"] == "Each job's copy number."
    query = {each["name"]: each for each in document.operations["GET /v1/events"]["parameters"]}
    assert "nested instance" in query["instance"]["description"]
    assert re.fullmatch("Only these jobs.* may be repeated.*", query["job"]["description"])


def test_only_the_open_routes_are_described_as_needing_no_token(document):
    open_routes = {route for route, each in document.operations.items() if not each.get("security")}

    assert open_routes == {"GET /healthz", "GET /v1/schema/jobspec"}


def test_the_server_starts_without_fastapi_and_so_without_making_the_document():
    check = "import sys, skerry.api.server.app; print('fastapi' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.slow
def test_real_replies_of_every_route_meet_their_schemas(daemon, document, tmp_path):
    ask_about_jobs(daemon, document.ask)
    ask_about_the_rest(daemon, document.ask)
    for line in daemon.get("/v1/events", since="start", follow=False).text.splitlines():
        if line.startswith("data: "):
            document.check({"$ref": "#/components/schemas/Event"}, json.loads(line[6:]))
    with fleet_in(tmp_path) as fleet:
        fleet.join(["far"], *REHEARSE)
        ask_of_real_nodes(fleet.daemon, document.ask)

    assert document.tried == document.operations.keys()


def ask_about_jobs(daemon, ask):
    tiny, wide = {"command": ["true"]}, {"command": ["true"], "cores": 16, "nodes": 2, "tasks": 2}
    running = hold(daemon, "share", gpu_memory="8GB", memory="1GB")
    hold(daemon, "slice", mig="any", queue="debug")
    hold(daemon, "capped", queue="debug")
    hold(daemon, "later", dependencies=[f"afterok:{running}", "begin-time:4000000000"])
    waiting = ask(daemon, "POST /v1/jobs", 201, wide, tag="tried")["id"]
    ask(daemon, "POST /v1/jobs/bulk", 201, {"jobspec": tiny, "copies": 2, "together": True})
    ask(daemon, "POST /v1/jobs/bulk", 201, {"jobspecs": [tiny], "max_running": 1})
    ask(daemon, "POST /v1/fit", 200, {"jobspecs": [tiny, wide, tiny | {"cores": 99}]})
    ask(daemon, "GET /v1/jobs", 200)
    ask(daemon, "GET /v1/jobs", 200, headers=token(daemon, "user"), limit=3)
    for part in "", "/jobspec", "/R", "/attempts", "/eventlog", "/stdout", "/stderr":
        ask(daemon, "GET /v1/jobs/{id}" + part, 200, at=running)
    ask(daemon, "PATCH /v1/jobs/{id}", 200, {"urgency": 3, "duration": "1h"}, at=waiting)
    for action in "hold", "release", "cancel", "acknowledge":
        ask(daemon, "POST /v1/jobs/{id}/" + action, 200, at=waiting)
    for action, more in ("hold", {}), ("release", {}), ("update", {"urgency": 3}):
        ask(daemon, f"POST /v1/jobs/{action}", 200, {"ids": [waiting, "f2"]} | more)
    ask(daemon, "POST /v1/jobs/status", 200, {"ids": [waiting, "f2"]})
    ask(daemon, "POST /v1/instance/failures/reap", 200, {"ids": [waiting]})
    ask(daemon, "POST /v1/jobs/wait", 200, {"tag": "tried", "until": "any", "timeout": 0})
    ask(daemon, "POST /v1/jobs/cancel", 200, {"tag": "tried"})
    ask(daemon, "POST /v1/jobs/cancel", 403, {"ids": [running]}, headers=token(daemon, "user"))
    ask(daemon, "POST /v1/jobs", 422, tiny | {"cores": 99})
    ask(daemon, "POST /v1/jobs", 422, tiny | {"cores": "many"})
    ask(daemon, "POST /v1/jobs", 422, tiny | {"gpus": 1, "mig": "any", "tasks": 2, "queue": "x"})
    ask(daemon, "GET /v1/jobs/{id}", 404, at="f2")
    ask(daemon, "GET /v1/jobs", 401, headers={"Authorization": ""})


def ask_about_the_rest(daemon, ask):
    ask(daemon, "POST /v1/nodes/{name}/drain", 200, {"reason": "a fan"}, at="node1")
    for form in "json", "R", "jgf", "text":
        ask(daemon, "GET /v1/resources", 200, format=form)
    ask(daemon, "POST /v1/nodes/{name}/undrain", 200, at="node1")
    for node in "node0", "node1":
        ask(daemon, "GET /v1/nodes/{name}", 200, at=node)
    made = ask(daemon, "POST /v1/tokens", 201, {"user": "nobody", "lifetime": "1d"})
    for path in "instance", "queues", "usage", "whoami", "tokens", "backup", "schema/jobspec":
        ask(daemon, f"GET /v1/{path}", 200)
    ask(daemon, "POST /v1/tokens/{id}/confirm", 200, at=made["id"])
    ask(daemon, "DELETE /v1/tokens/{id}", 200, at=made["id"])
    ask(daemon, "GET /v1/events", 200, follow=False)
    ask(daemon, "GET /healthz", 200)
    ask(daemon, "GET /metrics", 200)


def ask_of_real_nodes(daemon, ask):
    own = daemon.resources()["nodes"][0]["name"]
    ask(daemon, "POST /v1/nodes/{name}/rescan", 200, at=own)
    ask(daemon, "GET /v1/resources", 200)
    ask(daemon, "DELETE /v1/nodes/{name}", 200, at="far")
    daemon.wait(daemon.submit({"command": ["sh", "-c", "kill -9 $$"], "retries": 1}))
    keeper = daemon.wait(daemon.submit({"command": ["touch", "a"], "scratch": True, "keep": ["a"]}))
    assert ask(daemon, "GET /v1/jobs/{id}/files", 200, at=keeper["id"])["files"]
    ask(daemon, "GET /v1/jobs/{id}/files/{path}", 200, at=keeper["id"])
    owner = daemon.cli("batch", "--wrap", *SLEEP).stdout.strip()
    eventually(lambda: ask(daemon, "GET /v1/jobs/{id}/processes", 200, at=owner)["processes"])
    ask(daemon, "POST /v1/jobs/{id}/signal", 200, {"signal": "CONT"}, at=owner)
    ask(daemon, "POST /v1/jobs/signal", 200, {"ids": [owner, "f2"], "signal": 18})
    ask(daemon, "POST /v1/jobs", 201, {"command": SLEEP}, instance=owner)
    ask(daemon, "GET /v1/jobs", 200, tree=True)
    ask(daemon, "GET /v1/resources", 200, instance=owner)
    ask(daemon, "GET /v1/instance", 200, instance=owner)
    daemon.cancel(daemon.submit({"command": SLEEP}, instance=owner))
    assert ask(daemon, "GET /v1/instance/failures", 200, instance=owner)["failures"]
    ask(daemon, "GET /v1/instance/failures", 200)
    holders = ask(daemon, "GET /v1/nodes/{name}", 200, at=own)["holders"]
    assert [holder["depth"] for holder in holders] == [0, 1]


@pytest.mark.slow
def test_no_request_that_the_document_suggests_gives_a_server_error(serve):
    daemon = serve("--exec", "none", "--topology", GPU_NODE, "--nodes", 2)
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{daemon.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {daemon.token}", "--seed", "1", "--no-shrink"),
        *("--checks", f"{CHECKS},response_schema_conformance", "--phases", "examples,fuzzing"),
        *("--max-examples", "10", "--suppress-health-check", "all"),
        *("--exclude-path", "/v1/events"),  # a stream with no end
    ]
    env = daemon.env | {"NO_PROXY": "127.0.0.1"}

    result = subprocess.run(
        command, cwd=daemon.directory, env=env, capture_output=True, text=True, check=False
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert daemon.jobs(), "no request got as far as making a job"


@pytest.mark.slow
def test_a_client_generated_from_the_document_has_every_route_and_works(daemon, document, tmp_path):
    generator = Path(sys.executable).with_name("openapi-python-client")
    (tmp_path / "openapi.json").write_text(json.dumps(document.whole))
    (tmp_path / "config.yaml").write_text("post_hooks: []")  # They only format the code.
    options = "--path openapi.json --config config.yaml --meta none --output-path generated"
    run = partial(subprocess.run, cwd=tmp_path, capture_output=True, text=True, check=False)

    made = run([generator, "generate", *options.split(), "--fail-on-warning"])

    assert (made.returncode, made.stderr) == (0, ""), made.stdout + made.stderr
    modules = {path.stem for path in tmp_path.glob("generated/api/*/*.py")} - {"__init__"}
    assert modules == {operation["operationId"] for operation in document.operations.values()}
    env = daemon.env | {"NO_PROXY": "127.0.0.1"}
    used = run([sys.executable, "-c", USE_THE_CLIENT, daemon.url, daemon.token], env=env)
    assert used.stdout.split() == ["one", "COMPLETED", "generated", "3", "many", "404", "2"], (
        used.stderr
    )
