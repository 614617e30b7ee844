"""Compare betahat's speed, peak memory and accuracy with those of each installed peer library.

    python benchmarks/compare.py [--quick] [--out DIRECTORY] [--update] [pytest options, such as -k]

Writes results.md and results.svg to DIRECTORY, which is benchmarks/results by default.
With --update, replaces only the measured rows of the report there.
fereg and pyfixest run under the interpreter that BETAHAT_PEER_PYTHON names.
"""

import os
import subprocess
import sys
from pathlib import Path

# These environment variables can make OpenBLAS select slower kernels for the peers.
OPENBLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

if __name__ == "__main__":
    environment = {
        name: value for name, value in os.environ.items() if name not in OPENBLAS_OVERRIDES
    }
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, "-q"]
    sys.exit(subprocess.call([*command, *sys.argv[1:]], env=environment))
