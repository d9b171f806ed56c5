"""A Ray cluster of two nodes on loopback. It writes its address to a file and runs until its input closes."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}

if __name__ == "__main__":
    os.environ.update(CLUSTER_ENVIRONMENT)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    with patch.object(Node, "start_api_server"):  # it would query cloud metadata addresses
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False)
    Path(sys.argv[1] + ".new").write_text(cluster.address)
    os.rename(sys.argv[1] + ".new", sys.argv[1])
    sys.stdin.read()
    cluster.shutdown()
