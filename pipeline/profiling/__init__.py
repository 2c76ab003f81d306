"""Timing a model on this board."""
