import pytest
import ray
from ray.cluster_utils import Cluster

LEAN = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}

pytest.register_assert_rewrite("tests.integrations.rllib.runs")


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """The driver's node has no CPUs, so remote runners are never on it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cluster"))
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **LEAN})
        ray.init(nodes.address, log_to_driver=False)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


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
