"""The `ringleader` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Python's SIGINT handler only sets a flag, which is not checked while `run_command` is running.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python ignores SIGXFSZ, and the rank processes would inherit that disposition.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return run_command([sys.executable, "-m", "ringleader"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
