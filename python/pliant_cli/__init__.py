"""The ``pliant`` command. It is apart from the package, so that it can say why that fails."""

import argparse
import sys

from pliant_cli.doctor import examine


def printable(text: str) -> str:
    """What a file says may not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def inspect(path: str) -> int:
    try:
        from pliant import LoadError
        from pliant._saving import describe
    except ImportError as error:
        sys.exit(f"pliant: {error}\n`pliant doctor` may tell more.")
    try:
        print(printable(describe(path)), end="")
    except (LoadError, OSError) as error:
        sys.exit(printable(f"pliant: {error}"))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="pliant", description="A compiler for PyTorch programs whose shapes keep changing."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "verify a saved model, and show its size, inputs and traces"
    commands.add_parser("inspect", help=summary, description=summary).add_argument("file")
    summary = "show versions, the processor's features, and why an import would fail"
    commands.add_parser("doctor", help=summary, description=summary)
    arguments = parser.parse_args()
    return inspect(arguments.file) if arguments.command == "inspect" else examine()
