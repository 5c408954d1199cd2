"""A workload's module in the runtimes that take ONNX, in float32 and on torch's threads."""

import tempfile
from typing import Any

import torch
from torch import Tensor

from measures import Program
from workloads import Workload


def onnx_runtime(file: str) -> Program:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def run(*args: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, args, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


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


def exported(work: Workload) -> dict[str, Program]:
    model: Any = work.program
    example = torch.export.ShapesCollection()
    for x in work.calls[0]:
        example[x] = dict.fromkeys(work.varying, torch.export.Dim.DYNAMIC)
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.onnx"
        shapes = example.dynamic_shapes(model.eval(), work.calls[0])
        torch.onnx.export(model, work.calls[0], file, dynamic_shapes=shapes, verbose=False)
        return {name: load(file) for name, load in RUNTIMES.items()}
