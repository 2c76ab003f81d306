"""Makes an int8 copy of a model, and checks it against the original on real pictures."""
