"""Tries what a first call needs, step by step, in a process that may crash."""

import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

FEATURES = {"sse4_2", "avx", "avx2", "fma", "f16c", "avx_vnni", "asimd", "asimddp", "bf16", "sve"}
FAMILIES = ("avx512", "amx")


def features() -> list[str]:
    """Those of the processor that bear on vector code."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "").split()
    return [flag for flag in flags if flag in FEATURES or flag.startswith(FAMILIES)]


def steps() -> Iterator[str]:
    """The name of each step before it is taken, and then its outcome."""
    yield "torch"
    import torch

    yield f"{torch.__version__}, with {torch.get_num_threads()} threads"
    yield "pliant"
    import pliant

    yield f"{pliant._C.version}, in {Path(pliant.__file__).parent}"
    yield "kernels"
    yield pliant._C.describe_cpu()
    yield "a test"

    def scores(x: torch.Tensor) -> torch.Tensor:
        return (x @ x.T).relu().sum(0)

    compiled = pliant.compile(scores, fullgraph=True)
    for x in (torch.randn(3, 4), torch.randn(5, 4)):
        torch.testing.assert_close(compiled(x), scores(x))
    yield "a compiled function matches eager"


def built_for() -> Iterator[str]:
    package = find_spec("pliant")
    folders = (package.submodule_search_locations if package else None) or []
    for extension in (path for folder in folders for path in Path(folder).glob("_C.*.so")):
        torch_version = extension.resolve().with_name("torch_version.txt").read_text()
        yield f"{extension.name.split('.')[1]} and torch {torch_version}"


def examine() -> int:
    print(f"python: {platform.python_implementation()} {platform.python_version()}")
    print(f"system: {platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}")
    print(f"processor: {' '.join(features())}")
    print(f"built for: {'; '.join(built_for()) or 'nothing, as there is no extension'}", flush=True)
    # By its path and with -P, so that no file in the current folder stands in for a package.
    child = subprocess.run([sys.executable, "-P", __file__], check=False)
    if child.returncode < 0:
        print(f"FAILED: it crashed with {signal.Signals(-child.returncode).name}")
    return int(child.returncode != 0)


if __name__ == "__main__":
    try:
        for count, text in enumerate(steps()):
            print(text, end="\n" if count % 2 else ": ", flush=True)
    except Exception as error:
        print(f"FAILED: {type(error).__name__}: {error}")
        sys.exit(1)
