"""All the services of one daemon."""

from typing import NamedTuple

from skerry.scheduler.service.access import AccessService
from skerry.scheduler.service.lookup import Lookup


class Services(NamedTuple):
    """What a route, or any other caller, is given of a daemon."""

    access: AccessService
    lookup: Lookup
