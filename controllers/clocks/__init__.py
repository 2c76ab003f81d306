"""Setting a board's clocks through cpufreq, and putting them back."""
