"""Run by `ec2e check` in the broker's Python. It fails, saying why, if the bindings cannot edit jobs."""

import sys

NOT_RUNNING = 3


def main() -> None:
    try:
        from ec2e.condor.schedd.connection import Connection, ScheddRefused
    except ImportError as error:
        sys.exit(f"it cannot load HTCondor's bindings: {error}")
    try:
        Connection(lambda: None)
    except ScheddRefused as error:
        print(f"the schedd refuses: {error}", file=sys.stderr)
        sys.exit(1 if "answers queries" in str(error) else NOT_RUNNING)


if __name__ == "__main__":
    main()
