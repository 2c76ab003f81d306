"""Marks for some of a test's cases."""

import pytest


def slow(*values):
    """These values of a parameter, as cases that `make test` leaves to the slow targets."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
