"""Models, their cuts, the tensor link, the worker and its client."""
