from tests.daemon import EXAMPLES

MORNING = EXAMPLES / "traces" / "morning.swf"


def swf(*jobs, processors=4):
    """Each job is (submit time, run time, processors, time limit)."""
    lines = [
        f"{id} {submit} -1 {run} {size} -1 -1 {size} {limit} -1 1 1 -1 -1 -1 -1 -1 -1\n"
        for id, (submit, run, size, limit) in enumerate(jobs, start=1)
    ]
    return f"; MaxProcs: {processors}\n{''.join(lines)}"


def starts(result):
    return [job["start"] for job in result["schedule"]]
