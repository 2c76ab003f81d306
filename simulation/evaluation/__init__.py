"""Comparing policies on the held-out scenarios."""
