"""How every placerd process words its log."""

import logging
import os

_JOURNAL_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


def printable(text: str) -> str:
    """Spell out control characters, so that text from outside cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def __init__(self, *, journal: bool) -> None:
        super().__init__()
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        lines = [printable(record.getMessage())]
        if record.exc_info:
            lines += map(printable, self.formatException(record.exc_info).splitlines())
        if self._journal:
            prefix = f"<{_JOURNAL_PRIORITIES.get(record.levelname, 6)}>"
        else:
            prefix = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower()}: "
        return "\n".join(prefix + line for line in lines)


def log_to_stderr(level: str = "INFO") -> None:
    """Send placerd's log to stderr, with journald's priorities if that is where it leads."""
    stderr = os.fstat(2)
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter(journal=os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}")
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    set_level(level)


def set_level(level: str) -> None:
    for name in ("placerd", "__main__"):
        logging.getLogger(name).setLevel(level.upper())
