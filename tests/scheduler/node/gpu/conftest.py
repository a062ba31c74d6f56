import pytest

from tests.scheduler.node.gpu.node import running


@pytest.fixture(scope="module")
def module_node(request, tmp_path_factory):
    module = request.module
    options, env = getattr(module, "OPTIONS", ()), getattr(module, "ENV", None)
    with running(tmp_path_factory.mktemp("node"), module.GPUS, *options, env=env) as node:
        yield node


@pytest.fixture
def node(module_node):
    """The module's daemon, idle, with the module's GPUS in good health."""
    yield module_node
    module_node.reset()
