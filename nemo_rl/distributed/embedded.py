"""Starting a private Ray that stays on loopback. The workarounds here are for Ray 2.61."""

import logging
import os
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node


def start_embedded(gpus: int) -> None:
    environment = {
        # Despite its name, this makes every Ray process bind to 127.0.0.1 on Linux too. Otherwise they
        # listen on all interfaces, and find their own address by connecting a socket to 8.8.8.8.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    os.environ.update(environment)
    ray_constants.ENABLE_RAY_CLUSTER = False  # the variable was read when Ray was imported
    # The API server queries cloud metadata addresses as it starts, even with the dashboard and usage
    # statistics off. No option disables it, and nothing here needs it.
    with patch.object(Node, "start_api_server"):
        ray.init(address="local", num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR)
