"""Starts Ray on loopback."""

import os

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import ray
from ray._private.node import Node


def start(folder, **options):
    """The API server runs the module for usage statistics, even where those are switched off.

    That module asks a cloud's metadata address, so the server is never started.
    """
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *args, **kwargs: None
    os.environ["HOME"] = folder  # Ray keeps a token there.
    ray.init("local", include_dashboard=False, _temp_dir=folder, **options)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
