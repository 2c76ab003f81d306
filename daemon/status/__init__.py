"""What a node shows: its status, its metrics and its problems."""
