"""Simulated boards and links, to train and compare policies."""
