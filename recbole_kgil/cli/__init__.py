"""The command line: a thin layer over `recbole_kgil.api`."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from recbole_kgil.cli.commands import run_command
from recbole_kgil.errors import KGILError, redact_passwords, translate_memory_errors


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line.

    Args:
        argv: The arguments after the program name. None reads `sys.argv`.

    Returns:
        The exit status: 0 on success, 2 for a usage error and 130 after an interrupt.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:  # garbage collection takes seconds while large libraries load, and at exit
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # ids and names are Unicode in every locale
    try:
        with translate_memory_errors():
            return run_command(arguments)
    except BrokenPipeError:  # the consumer, such as head, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (KGILError, OSError) as error:
        if "--debug" in arguments:
            raise
        print(f"error: {redact_passwords(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. --resume=DIRECTORY continues a run or a search.", file=sys.stderr)
        return 130
