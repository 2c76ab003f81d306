"""Models, their cuts, their store and their inputs."""
