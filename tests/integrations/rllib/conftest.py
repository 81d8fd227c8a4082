import contextlib

import pytest

from .cluster import LEAN, head_node

pytest.register_assert_rewrite("tests.integrations.rllib.runs")


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as running:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("cluster"))
            nodes = running.enter_context(head_node())
        yield nodes


@pytest.fixture(scope="package")
def other_node(cluster, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("node"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # as on a machine
        cluster.add_node(num_cpus=3, **LEAN)


@pytest.fixture
def build(cluster, request):
    """Builds algorithms, and stops them afterwards."""
    built = []

    def build(config):
        if config.num_env_runners or config.num_learners or config.evaluation_num_env_runners:
            request.getfixturevalue("other_node")
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()
