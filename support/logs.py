"""How every placerd process words its log."""

import logging
import os

_JOURNAL_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


def printable(text: str) -> str:
    """Spell out control characters, so that text from outside cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def journal_prefix(level: str) -> str:
    """What gives a line its priority if stderr leads to journald, and otherwise nothing."""
    stderr = os.fstat(2)
    if os.environ.get("JOURNAL_STREAM") != f"{stderr.st_dev}:{stderr.st_ino}":
        return ""
    return f"<{_JOURNAL_PRIORITIES.get(level, 6)}>"


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = [record.getMessage()]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        stamp = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower()}: "
        prefix = journal_prefix(record.levelname) or stamp
        return "\n".join(prefix + printable(line) for line in lines)


def log_to_stderr(level: str = "INFO") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    set_level(level)


def set_level(level: str) -> None:
    for name in ("placerd", "__main__"):
        logging.getLogger(name).setLevel(level.upper())
