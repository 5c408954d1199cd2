"""The way through a file, for tests."""

import tempfile
from pathlib import Path

import pliant


def reloaded(compiled):
    with tempfile.TemporaryDirectory() as folder:
        pliant.save(compiled, Path(folder, "model.pliant"))
        return pliant.load(Path(folder, "model.pliant"))
