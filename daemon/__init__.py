"""The control process: config, periodic loops, MQTT, commands and metrics."""
