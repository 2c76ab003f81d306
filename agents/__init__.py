"""Policies that choose a plan: classic ones and the DQN."""
