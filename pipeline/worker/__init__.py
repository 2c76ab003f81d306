"""The worker process, as a head and as a peer."""
