"""All the services of one daemon."""

from typing import NamedTuple

from skerry.scheduler.service.access import AccessService
from skerry.scheduler.service.channels import ChannelService
from skerry.scheduler.service.events import EventService
from skerry.scheduler.service.jobs import JobService
from skerry.scheduler.service.kept_files import KeptFileService
from skerry.scheduler.service.lifetime import LifetimeService
from skerry.scheduler.service.nodes import NodeService
from skerry.scheduler.service.operations import OperationsService
from skerry.scheduler.service.page import PageService
from skerry.scheduler.service.queues import QueueService
from skerry.scheduler.service.selections import SelectionService
from skerry.scheduler.service.submissions import SubmissionService


class Services(NamedTuple):
    """What a route, or any other caller, is given of a daemon."""

    access: AccessService
    submissions: SubmissionService
    jobs: JobService
    kept_files: KeptFileService
    channels: ChannelService
    selections: SelectionService
    queues: QueueService
    nodes: NodeService
    events: EventService
    operations: OperationsService
    page: PageService
    lifetime: LifetimeService
