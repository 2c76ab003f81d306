"""Given `PARENT_PID COMMAND...`, becomes that command, which then dies with its parent.

A process can only ask this for itself, and `preexec_fn` is unsafe in a parent with threads.
"""

import ctypes
import os
import signal
import sys

from placerd.support.child import PR_SET_PDEATHSIG


def main() -> None:
    parent_pid, *command = sys.argv[1:]
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(parent_pid):
        os.execv(command[0], command)


if __name__ == "__main__":
    main()
