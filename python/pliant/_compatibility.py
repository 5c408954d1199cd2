"""Refuses another torch than the one built against, before the extension could crash on it."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch  # which also loads the libraries that the extension links to


def require_torch(built_for: str) -> None:
    if re.findall(r"\d+", torch.__version__)[:3] != built_for.split("."):
        raise ImportError(
            f"this pliant was built for torch {built_for}, and torch {torch.__version__} is "
            f"installed. Either run `pip install torch=={built_for}`, or build pliant against "
            "your torch: `pip install --no-build-isolation --no-deps .` in its source folder."
        )


# In a source tree the extension is a link into one of several builds, each with its own torch.
if (_extension := find_spec("pliant._C")) and _extension.origin:
    _record = Path(_extension.origin).resolve().with_name("torch_version.txt")
    require_torch(_record.read_text(encoding="ascii"))
