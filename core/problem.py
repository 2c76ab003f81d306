"""Something wrong that placerd can work around, and that a person should hear about."""

from msgspec import Struct


class Problem(Struct, frozen=True, kw_only=True):
    code: str
    """Stable, for scripts: `no_cpufreq`, `wrong_key` and so on."""
    message: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.message} {self.fix}" if self.fix else self.message
