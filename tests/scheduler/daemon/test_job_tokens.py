import hmac


def test_a_jobs_token_is_as_earlier_releases_made_it_and_differs_for_each_attempt(in_process):
    rig = in_process()
    rig.submit()
    job = rig.submit(retries=1)
    token = rig.nodes.launches[job].token
    signature = hmac.digest(rig.store.job_secret, b"%d.1" % job, "sha256")
    assert token == f"job.{job:016x}.{signature.hex()}"

    rig.nodes.end(job, exit_code=1)
    rig.time.advance(600)
    assert rig.nodes.launches[job].token != token
