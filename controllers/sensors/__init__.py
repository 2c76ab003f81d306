"""Reading a board's temperature, power, load and throttling."""
