"""What the worker's two roles share."""
