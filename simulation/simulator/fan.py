"""A Pi 5's fan, which the kernel steps up and down with the temperature."""

# From Raspberry Pi's documentation and the board's device tree.
STEPS_AT_C = (50.0, 60.0, 67.5, 75.0)
HYSTERESIS_C = 5.0
DUTY_RATIOS = tuple(pwm / 255 for pwm in (0, 75, 125, 175, 250))


def next_step(step: int, temperature_c: float) -> int:
    """Step 0 is at rest. A step is kept until the board is well below where it began."""
    return sum(
        temperature_c >= start_c - (HYSTERESIS_C if index < step else 0.0)
        for index, start_c in enumerate(STEPS_AT_C)
    )
