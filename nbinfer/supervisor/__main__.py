"""python -m nbinfer.supervisor RUN_FOLDER CLIENT_PID: starts a supervisor, prints its pid and exits."""

import os
import sys


def main() -> None:
    # Some front ends kill all of a kernel's descendants, so the supervisor is left without a parent of ours.
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.setsid()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    from nbinfer.supervisor.server import run

    run(sys.argv[1], int(sys.argv[2]))


if __name__ == "__main__":
    main()
