"""A client for the host's monitoring daemon: msMonitor or dynolog."""
