"""Building and running the stages of a model."""
