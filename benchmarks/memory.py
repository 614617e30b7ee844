"""Peak memory of one call, from the resident set size (RSS) that Linux reports."""

import ctypes
import math
import re
import sys
from pathlib import Path


def read_process_memory(field_name):
    """Return the field `field_name` of /proc/self/status, in bytes."""
    status_text = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field_name}:\s*(\d+)", status_text)[1])


def measure_peak_memory(call):
    """Return `call()`, and the peak increase in RSS in bytes, which is NaN except on Linux."""
    if sys.platform != "linux":
        return call(), math.nan
    # Release freed pages, which `call` could otherwise reuse without increasing the RSS.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak RSS
    initial_bytes = read_process_memory("VmRSS")
    output = call()
    return output, read_process_memory("VmHWM") - initial_bytes
