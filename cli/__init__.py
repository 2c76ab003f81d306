"""The placerd command, one module per subcommand."""
