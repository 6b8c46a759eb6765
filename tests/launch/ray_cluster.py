"""Run as a script: a real two-node Ray cluster with declared devices, which obeys one JSON order per line."""

import json
import os
import sys
from contextlib import ExitStack

from meshwright.launch.cluster.settings import apply, isolate


def answer(value):
    print("answer", json.dumps(value), flush=True)


def serve(held: ExitStack):
    settings = isolate(held)
    # A dead node is then declared so within seconds. A slow one still has its usual time to answer.
    apply({**settings, "RAY_health_check_period_ms": "300", "RAY_health_check_initial_delay_ms": "1000"})

    import ray
    from ray.cluster_utils import Cluster

    def node(**resources):
        return {"num_cpus": 2, "num_gpus": resources.pop("GPU", 0), "resources": {"TPU": 0, **resources}}

    cluster = Cluster(initialize_head=True, head_node_args=node(NPU=2) | {"include_dashboard": False})
    held.callback(cluster.shutdown)
    cluster.add_node(**node(NPU=2, GPU=2, **{"accelerator_type:Ascend910B3": 1}))
    ray.init(cluster.address, log_to_driver=False)
    held.callback(ray.shutdown)
    answer({"address": cluster.address, "env": {name: os.environ.get(name) for name in settings}})

    for order, argument in map(json.loads, sys.stdin):
        if order == "add":
            answer(cluster.add_node(**node(**argument)).node_id)
        elif order == "remove":
            [doomed] = [node for node in cluster.worker_nodes if node.node_id == argument["node"]]
            answer(cluster.remove_node(doomed, allow_graceful=argument["graceful"]))
        else:
            groups = ray.util.placement_group_table().values()
            answer([group["state"] for group in groups if group["state"] != "REMOVED"])


if __name__ == "__main__":
    with ExitStack() as held:
        serve(held)
