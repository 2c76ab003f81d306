"""The connections between workers."""
