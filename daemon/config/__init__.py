"""config.yaml: its keys, and how it is read and checked."""
