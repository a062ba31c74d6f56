import json
import pwd
import time

import pytest

from tests import needs
from tests.callers import ADA, BOB, bearer, cli_as, not_as_root, over_socket
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.shapes import shell

HELD = {"urgency": 0}
PRIVATE_PARTS = ("jobspec", "eventlog", "stdout", "stderr")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE]) as daemon:
        yield daemon


def submit(daemon, caller, jobspec, **params):
    response = daemon.http.post("/v1/jobs", json=jobspec, headers=caller, params=params)
    assert response.status_code == 201, response.text
    return response.json()


def status(daemon, caller, request, **options):
    return daemon.http.request(*request.split(), headers=caller, **options).status_code


def test_a_token_works_until_it_is_revoked_and_only_its_digest_is_kept(serve):
    daemon = serve("--exec", "none", "--topology", GPU_NODE)
    secret = daemon.cli("token", "create", ADA, "--label", "laptop").stdout.strip()
    revoked, ada = bearer(daemon, BOB), {"Authorization": f"Bearer {secret}"}
    assert daemon.cli("token", "revoke", 2).returncode == 0
    assert status(daemon, revoked, "GET /v1/jobs") == 401

    daemon.restart(kill=True)

    assert daemon.http.get("/v1/whoami", headers=ada).json()["user"] == ADA
    assert status(daemon, revoked, "GET /v1/jobs") == 401
    assert over_socket(daemon, "/v1/jobs", "-HAuthorization: " + revoked["Authorization"])[0] == 401
    listing = daemon.cli("token", "list").stdout
    assert listing.split()[6:9] == ["1", ADA, "user"]
    assert listing.split()[-2:] == ["never", "laptop"]
    kept = b"".join(path.read_bytes() for path in daemon.state.iterdir() if path.is_file())
    assert secret.encode() not in kept + daemon.get("/v1/tokens").content


def test_a_token_ends_with_its_lifetime(daemon):
    lasting, brief = bearer(daemon, ADA, lifetime="1h"), bearer(daemon, ADA, lifetime="10ms")
    time.sleep(0.02)
    assert [status(daemon, each, "GET /v1/jobs") for each in (lasting, brief)] == [200, 401]


@pytest.mark.parametrize(
    ("body", "pointer"),
    [
        ({}, "/user"),
        ({"user": "a\x1b[2J"}, "/user"),
        ({"user": ADA, "role": ["admin"]}, "/role"),
        ({"user": ADA, "lifetime": 30}, "/lifetime"),
        ({"user": ADA, "lifetime": "inf"}, "/lifetime"),
        ({"user": ADA, "label": "x" * 256}, "/label"),
    ],
)
def test_a_bad_request_for_a_token_names_the_field(daemon, body, pointer):
    assert daemon.http.post("/v1/tokens", json=body).json()["errors"][0]["pointer"] == pointer


def test_only_the_owner_or_an_admin_sees_inside_a_job_or_cancels_it(daemon):
    ada, bob, admin = bearer(daemon, ADA), bearer(daemon, BOB), bearer(daemon, BOB, "admin")
    path = "/v1/jobs/" + submit(daemon, ada, shell("true"), **HELD)["id"]

    for request in *(f"GET {path}/{part}" for part in PRIVATE_PARTS), f"POST {path}/cancel":
        assert status(daemon, bob, request) == 403, request
        assert daemon.get(path).json()["state"] == "SCHED"
        assert [status(daemon, caller, request) for caller in (ada, admin)] == [200, 200]


def test_others_see_that_a_job_exists_but_not_its_command_or_paths(daemon):
    ada, bob = bearer(daemon, ADA), bearer(daemon, BOB)
    jobspec = {"command": ["/hush/app", "--key=hush"], "cwd": "/hush"}
    job = daemon.wait(submit(daemon, ada, jobspec, tag="shown"))
    assert "hush" in job["reason"]["message"]

    for path in f"/v1/jobs/{job['id']}", "/v1/jobs?tag=shown":
        assert "--key=hush" in daemon.http.get(path, headers=ada).text
        seen = daemon.http.get(path, headers=bob).text
        assert "hush" not in seen
        assert f'"user":"{ADA}","state":"INACTIVE","result":"FAILED"' in seen
    assert job["id"] in daemon.cli("show", job["id"], env=as_holder(daemon, bob)).stdout


def as_holder(daemon, caller):
    return daemon.env | {"SKERRY_URL": daemon.url, "SKERRY_TOKEN": caller["Authorization"][7:]}


def test_a_read_only_token_can_use_no_route_that_changes_anything(daemon):
    reader = bearer(daemon, ADA, "read-only")
    job = submit(daemon, bearer(daemon, ADA), shell("true"), **HELD)["id"]
    none = {"ids": []}
    harmless = {
        "/v1/fit": {"jobspecs": [shell("true")]},
        "/v1/jobs/status": none,
        "/v1/jobs/wait": none,
    }

    for path, methods in daemon.get("/openapi.json").json()["paths"].items():
        for method in methods.keys() - {"get"}:
            request = f"{method} {path.replace('{id}', job)}"
            expected = 200 if path in harmless else 403
            assert status(daemon, reader, request, json=harmless.get(path, {})) == expected
    assert status(daemon, reader, f"GET /v1/jobs/{job}/jobspec") == 200


def test_only_an_admin_drains_expedites_or_handles_tokens(daemon):
    user, admin = bearer(daemon, ADA), bearer(daemon, ADA, "admin")
    for request, body in {
        "POST /v1/nodes/node0/drain": {},
        "POST /v1/nodes/node0/undrain": {},
        "POST /v1/jobs?urgency=17": shell("true"),
        "POST /v1/jobs/bulk?urgency=31": {"jobspec": shell("true")},
        "POST /v1/tokens": {"user": BOB},
        "GET /v1/tokens": None,
        "DELETE /v1/tokens/1": None,
    }.items():
        assert status(daemon, user, request, json=body) == 403, request
        assert status(daemon, admin, request, json=body) in (200, 201), request


def test_an_idempotency_key_is_per_user(daemon):
    key = {"Idempotency-Key": "the same"}
    first, again, other = (
        submit(daemon, bearer(daemon, user) | key, shell("true"), **HELD)["id"]
        for user in (ADA, ADA, BOB)
    )
    assert first == again != other


def test_all_means_ones_own_jobs_even_for_an_admin(daemon):
    admin = bearer(daemon, ADA, "admin")
    own, others = (submit(daemon, c, shell("true"), **HELD) for c in (admin, bearer(daemon, BOB)))
    env = as_holder(daemon, admin)

    assert daemon.cli("cancel", "--all", env=env).returncode == 0
    assert daemon.cli("wait", "--all", "--timeout", "20s", env=env).returncode == 0
    assert [daemon.job(job)["state"] for job in (own, others)] == ["INACTIVE", "SCHED"]
    assert daemon.cli("cancel", "--all", "--user", "all", env=env).returncode == 0
    assert daemon.job(others)["result"] == "CANCELED"


def test_under_root_a_job_runs_as_its_user_and_its_token_is_no_more_than_that_user(serve):
    needs.root()
    daemon = serve()
    uid = pwd.getpwnam(ADA).pw_uid
    ask = 'curl -s --unix-socket "${SKERRY_URL#unix:}" -H "Authorization: Bearer $SKERRY_TOKEN"'
    jobspec = shell(f"id -u; {ask} http://skerry/v1/whoami") | {"cwd": "/"}

    job = daemon.wait(submit(daemon, bearer(daemon, ADA, "admin"), jobspec))

    runs_as, acts_as = daemon.stdout(job).splitlines()
    assert json.loads(acts_as) == {"user": ADA, "uid": uid, "role": "user"}
    assert int(runs_as) == uid
    refusal = daemon.http.post("/v1/tokens", json={"user": "no-such-account"})
    assert "no Unix account" in refusal.json()["detail"]


def test_under_root_other_users_find_the_socket_and_are_known_by_their_uid(daemon):
    needs.root()
    uid = pwd.getpwnam(BOB).pw_uid
    _, own = over_socket(daemon, "/v1/jobs?urgency=0", "-d", json.dumps(shell("true")), uid=uid)
    roots = daemon.submit(shell("true"), **HELD)

    assert own["user"] == BOB
    assert cli_as(daemon, BOB, "cancel", own["id"]).returncode == 0
    assert "belongs to root" in cli_as(daemon, BOB, "cancel", roots["id"]).stderr
    assert over_socket(daemon, "/v1/tokens", uid=uid)[0] == 403
    assert "has no account" in over_socket(daemon, "/v1/jobs", uid=54321)[1]["detail"]


def test_a_daemon_that_is_not_root_says_whose_account_jobs_use(serve):
    daemon = serve("--topology", GPU_NODE, prefix=not_as_root())
    made = daemon.cli("token", "create", "grace")
    grace = {"Authorization": f"Bearer {made.stdout.strip()}"}
    own = daemon.get("/v1/whoami").json()

    for said in daemon.log, made.stderr:
        assert f"every job runs as its own account, {own['user']}" in said
    job = submit(daemon, grace, shell("echo $(id -u) $SKERRY_TOKEN; sleep 600") | {"cwd": "/"})
    uid, token = eventually(lambda: daemon.stdout(job)).split()
    assert int(uid) == own["uid"]
    as_job = daemon.http.get("/v1/whoami", headers={"Authorization": f"Bearer {token}"})
    assert as_job.json()["user"] == "grace"

    if not_as_root():
        socket = (daemon.runtime / "skerry" / "skerry.sock").resolve()
        for opened in socket.parent, socket:
            opened.chmod(0o777)
        assert over_socket(daemon, "/v1/jobs", uid=65534)[0] == 403
        socket.parent.chmod(0o700)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, 200),
        ({"Origin": "http://head:8750", "Host": "head:8750"}, 200),
    ],
)
def test_another_site_is_refused_even_if_a_proxy_adds_the_token(daemon, headers, expected):
    response = daemon.http.post("/v1/fit", json={"jobspecs": [shell("true")]}, headers=headers)
    assert response.status_code == expected
    preflight = daemon.http.options("/v1/jobs", headers=headers)
    assert not [name for name in (*response.headers, *preflight.headers) if "access-" in name]


@pytest.mark.parametrize(
    "header", ["Origin: http://skerry", "Host: rebound.example:8000", "X-Forwarded-For: 192.0.2.1"]
)
def test_a_request_relayed_to_the_socket_does_not_get_the_relays_identity(daemon, header):
    assert over_socket(daemon, "/v1/jobs")[0] == 200
    assert over_socket(daemon, "/v1/jobs", "-H", header)[0] == 401


def test_a_token_stops_when_its_account_has_expired(serve, tmp_path):
    needs.root()
    (tmp_path / "shadow").write_text(f"{ADA}:!:19000:0:99999:7::1:\n{BOB}:!:19000:0:99999:7:::\n")
    mount = f'mount --bind {tmp_path}/shadow /etc/shadow && exec "$@"'
    daemon = serve(prefix=[needs.program("unshare"), "--mount", "sh", "-c", mount, "sh"])

    expired, locked = (
        daemon.http.get("/v1/whoami", headers=bearer(daemon, user)) for user in (ADA, BOB)
    )

    assert (expired.status_code, locked.status_code) == (403, 200)
    assert "has expired" in expired.json()["detail"]
