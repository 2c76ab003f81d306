"""Reads the outputs of classifiers and detectors, and refuses those that cannot be read right."""
