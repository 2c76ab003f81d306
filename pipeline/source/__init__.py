"""The built-in source, which reads cameras and files."""
