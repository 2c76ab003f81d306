"""Operators' commands, and the settings that they change."""
