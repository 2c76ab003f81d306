"""The processes that the control process keeps alive."""
