"""Holds the sources to the table of folders in docs/architecture.md.

A folder may include those that its row names, and whatever they may include. A row names only rows
below it, so there is no cycle. Given a build folder, this also checks what each object file calls,
which finds a function that is declared low and defined high.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TABLE = "docs/architecture.md"
Layers = dict[str, set[str]]


def read_layers(root: Path) -> Layers:
    """For each folder, all that it may use, itself included."""
    section = (root / TABLE).read_text().partition("\n## Folders\n")[2].partition("\n## ")[0]
    layers: Layers = {}
    for folder, names in reversed(re.findall(r"^\| `([\w/]+)` \|.*\|(.*)\|$", section, re.M)):
        below = re.findall(r"`([\w/]+)`", names)
        for name in below:
            if name not in layers:
                sys.exit(f"{TABLE}: the row of {folder} names {name}, which is no row below it")
        layers[folder] = {folder}.union(*(layers[name] for name in below))
    return layers


def folder_of(root: Path, source: Path) -> str:
    return source.resolve().parent.relative_to(root / "src").as_posix()


def check_includes(root: Path, layers: Layers) -> Iterator[str]:
    sources = sorted(path for path in (root / "src").rglob("*") if path.suffix in (".h", ".cpp"))
    folders = {folder_of(root, source) for source in sources}
    for folder in sorted(folders ^ layers.keys()):
        yield f"{TABLE}: src/{folder} has no {'row' if folder in folders else 'sources'}"
    for source in sources:
        own = folder_of(root, source)
        for number, line in enumerate(source.read_text().splitlines(), 1):
            match = re.match(r'\s*#\s*include\s*["<](.+?)[">]', line)
            if not match or own not in layers:
                continue
            header = next(
                (path for at in (source.parent, root / "src") if (path := at / match[1]).is_file()),
                None,
            )
            if header and (used := folder_of(root, header)) not in layers[own]:
                yield (
                    f"{source.relative_to(root)}:{number}: {own} may not include {used}. "
                    f"{TABLE} has the layers."
                )


def symbols(objects: list[str], which: str) -> Iterator[tuple[str, str]]:
    """Each object file with the name of each of pliant's own functions and variables."""
    command = ["nm", "--demangle", "--extern-only", "--print-file-name", which, *objects]
    listing = subprocess.check_output(command, text=True)
    yield from re.findall(r"^(.+?):[\da-f ]+ [TDBRU] (pliant::.*)$", listing, re.M)


def check_calls(root: Path, layers: Layers, build: Path) -> Iterator[str]:
    sources = {
        str(build / entry["command"].split(" -o ")[1].split(" -c ")[0]): Path(entry["file"])
        for entry in json.loads((build / "compile_commands.json").read_text())
        if Path(entry["file"]).resolve().is_relative_to(root / "src")
    }
    definers = {name: sources[path] for path, name in symbols([*sources], "--defined-only")}
    for path, name in symbols([*sources], "--undefined-only"):
        own, used = folder_of(root, sources[path]), folder_of(root, definers[name])
        if used not in layers[own]:
            yield f"{sources[path]}: {own} may not use {name}, which is defined in {used}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, help="a folder with a finished build")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1])
    arguments = parser.parse_args()
    root = arguments.root.resolve()
    layers = read_layers(root)
    faults = list(check_includes(root, layers))
    if arguments.build and not faults:
        faults += check_calls(root, layers, arguments.build)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
