import resource

import pytest

from skerry.scheduler.host.clock import SYSTEM_CLOCK
from skerry.scheduler.node.shepherd import linux


@pytest.mark.parametrize("boot_id", [SYSTEM_CLOCK.boot_id, linux.boot_id], ids=["host", "shepherd"])
def test_the_boot_id_is_still_known_when_no_file_can_be_opened(boot_id):
    at_the_start = boot_id()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        later = boot_id()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    assert later == at_the_start != ""
