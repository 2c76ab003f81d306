"""One-off jobs: checking a board, installing the service, and reaching other nodes."""
