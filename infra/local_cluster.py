"""A Ray cluster of several nodes on this machine's loopback, with declared GPUs, to rehearse a gang on CPUs.

python infra/local_cluster.py --domains 2 --nodes_per_domain 2
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

from marin.executor.backends.capacity import ACCELERATOR_LABEL, DOMAIN_LABEL
from marin.overrides.ray import only_essential_processes, set_switches

_ANSWER = "answer "  # Ray prints to the same stream
_OBJECT_STORE_BYTES = 100 << 20


class Cluster:
    """It lives in a process of its own, which ends with its owner's. Workers get the environment of that moment."""

    def __init__(self, **environment: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        )
        self.address: str = self._ask("address")

    def add_node(self, domain: str) -> str:
        """One CPU and one GPU. Returns its id."""
        return self._ask("add_node", domain=domain)

    def kill_node(self, node: str) -> None:
        self._ask("kill_node", node=node)

    def drain_node(self, node: str) -> None:
        """What a cloud's notice of preemption leads to."""
        self._ask("drain_node", node=node)

    def stop(self) -> None:
        self._process.communicate()

    def _ask(self, command: str, **arguments: str) -> Any:
        print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)
        for line in self._process.stdout or ():
            if line.startswith(_ANSWER):
                return json.loads(line.removeprefix(_ANSWER))
        raise RuntimeError(f"The local cluster ended during {command}. Its error is above.")


class _Server:
    def __init__(self) -> None:
        from ray import cluster_utils

        # A node that is merely slow, on a busy machine, must not be taken for dead.
        health = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0, "health_check_timeout_ms": 30_000}
        self._node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": _OBJECT_STORE_BYTES}
        head = self._node | {"_system_config": health}
        self._cluster: Any = cluster_utils.Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
        self._nodes: dict[str, Any] = {}

    def address(self) -> str:
        return self._cluster.address

    def add_node(self, domain: str) -> str:
        node = self._cluster.add_node(
            num_gpus=1, labels={DOMAIN_LABEL: domain, ACCELERATOR_LABEL: "GB200"}, **self._node
        )
        self._nodes[node.node_id] = node
        return node.node_id

    def kill_node(self, node: str) -> None:
        self._cluster.remove_node(self._nodes.pop(node), allow_graceful=False)

    def drain_node(self, node: str) -> None:
        from ray.core.generated import autoscaler_pb2

        reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
        self._cluster.head_node.get_gcs_client().drain_node(node, reason, "preempted", 2**62)


def _serve() -> None:
    set_switches()
    with only_essential_processes():
        server = _Server()
        for line in sys.stdin:
            command, arguments = json.loads(line)
            print(_ANSWER + json.dumps(getattr(server, command)(**arguments)), flush=True)


def _keep_up(domains: int, nodes_per_domain: int) -> None:
    cluster = Cluster()
    try:
        for index in range(domains * nodes_per_domain):
            cluster.add_node(f"rack{index // nodes_per_domain}")
        print(f"Up until Ctrl-C. In another shell:\nexport RAY_ADDRESS={cluster.address} RAY_AUTH_MODE=disabled")
        sys.stdout.flush()
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()
    finally:
        cluster.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--domains", type=int, default=2, help="NVLink domains")
    parser.add_argument("--nodes_per_domain", type=int, default=2, help="each with one CPU and one declared GB200")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        _serve()
    else:
        _keep_up(options.domains, options.nodes_per_domain)
