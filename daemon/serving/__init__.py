"""The control process's side of the HTTP server and of Frigate's socket."""
