"""libfaketime 0.9.10 breaks the absolute monotonic sleep behind Python 3.11's `time.sleep`."""

import select
import time

time.sleep = lambda seconds: select.select([], [], [], seconds) and None
