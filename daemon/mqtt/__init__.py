"""The connection to the broker, and its topics."""
