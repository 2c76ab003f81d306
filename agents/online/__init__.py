"""Learning on a cluster that is in service."""
