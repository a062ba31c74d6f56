import subprocess
import sys
from pathlib import Path

from tests.daemon import GPU_NODE

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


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
