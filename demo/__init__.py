"""A cluster of virtual boards on one machine."""
