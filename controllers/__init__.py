"""This board: its sensors, its clocks and the thermal guard."""
