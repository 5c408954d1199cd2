"""One start of a server, for serving.py. It imports nothing but torch before the clock starts.

usage: serve_once.py RUNTIME MODEL ANSWERS
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Program = Callable[..., Any]


def megabytes(field: str) -> float:
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def saved_model(file: str) -> Program:
    import pliant

    return pliant.load(file)


def onnx_runtime(file: str) -> Program:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def run(*args: torch.Tensor) -> torch.Tensor:
        feed = {name: x.numpy() for name, x in zip(names, args, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def aot_inductor(file: str) -> Program:
    """By its C++ loader, since `aoti_load_package` would first spend seconds importing Inductor."""
    loader: Any = torch._C._aoti.AOTIModelPackageLoader
    package = loader(file, "model", False, 1, -1)
    return lambda *args: package.boxed_run(list(args))[0]


LOADERS = {"pliant": saved_model, "ONNX Runtime": onnx_runtime, "AOTInductor": aot_inductor}


@torch.no_grad()
def main(runtime: str, file: str, answers_file: str) -> None:
    answers = torch.load(answers_file)
    Path("/proc/self/clear_refs").write_text("5")
    before, private, start = megabytes("VmRSS"), megabytes("RssAnon"), time.perf_counter()
    program = LOADERS[runtime](file)
    loaded = time.perf_counter()
    results = [program(*answers[0][0])]
    figures = [loaded - start, time.perf_counter() - start, megabytes("VmHWM") - before]
    results += [program(*args) for args, _ in answers[1:]]
    figures += [megabytes("VmHWM") - before, megabytes("RssAnon") - private]
    start = time.perf_counter()
    for args, _ in answers:
        program(*args)
    figures.append(time.perf_counter() - start)
    torch.testing.assert_close(results, [want for _, want in answers], rtol=1e-3, atol=1e-4)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
