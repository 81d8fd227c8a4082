import contextlib

import ray
from ray.cluster_utils import Cluster

LEAN = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}


@contextlib.contextmanager
def head_node():
    """A cluster of the driver's node. That has no CPUs, so remote runners are never on it."""
    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **LEAN})
    try:
        ray.init(nodes.address, log_to_driver=False)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
