"""A cluster that can be stepped, one decision at a time."""
