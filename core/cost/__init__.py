"""The cost model, and how measurements correct it."""
