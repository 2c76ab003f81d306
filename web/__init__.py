"""HTTP and Frigate's socket: other programs' ways to the models, and the live page."""
