"""Refuses another torch than the one built against, before the extension could crash on it."""

import re
from pathlib import Path

import torch  # which also loads the libraries that the extension links to


def require_torch(built_for: str) -> None:
    if re.findall(r"\d+", torch.__version__)[:3] != built_for.split("."):
        raise ImportError(
            f"this pliant was built for torch {built_for}, and torch {torch.__version__} is "
            f"installed. Either run `pip install torch=={built_for}`, or build pliant against "
            "your torch: `pip install --no-build-isolation --no-deps .` in its source folder."
        )


require_torch(Path(__file__).with_name("torch_version.txt").read_text(encoding="ascii"))
