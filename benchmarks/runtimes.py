"""A workload's module in the runtimes that take ONNX, in float32 and on torch's threads."""

import tempfile
from typing import Any

import torch
from torch import Tensor

from measures import Program
from serve_once import onnx_runtime
from workloads import Workload


def open_vino(file: str) -> Program:
    import openvino

    # Pinning would bind the other contenders' thread too.
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(file, "CPU", settings)

    def run(*args: Tensor) -> Tensor:
        return torch.from_numpy(model([x.numpy() for x in args])[0])

    return run


RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}


def dynamic_shapes(work: Workload) -> Any:
    example = torch.export.ShapesCollection()
    for x in work.calls[0]:
        example[x] = dict.fromkeys(work.varying, torch.export.Dim.DYNAMIC)
    return example.dynamic_shapes(work.program, work.calls[0])


def write_onnx(work: Workload, file: str) -> None:
    model: Any = work.program
    shapes = dynamic_shapes(work)
    torch.onnx.export(model.eval(), work.calls[0], file, dynamic_shapes=shapes, verbose=False)


def exported(work: Workload) -> dict[str, Program]:
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(work, f"{folder}/model.onnx")
        return {name: load(f"{folder}/model.onnx") for name, load in RUNTIMES.items()}
