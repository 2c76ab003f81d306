"""The messages between processes and nodes, and their bytes."""
