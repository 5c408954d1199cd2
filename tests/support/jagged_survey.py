"""Runs torch's table of ops on jagged tensors through pliant."""

import dataclasses

import torch

import pliant
from harness import tensors


@dataclasses.dataclass
class Outcome:
    samples: int = 0  # that eager can run
    refusals: list[str] = dataclasses.field(default_factory=list)


def rows(result):
    return [[y.clone() for y in x.unbind()] if x.is_nested else x for x in tensors(result)]


def right_answer(op, sample, eager):
    """Eager counts what holes hold into a reduction over the ragged dimension. We do not."""
    x = sample.input
    if not isinstance(x, torch.Tensor) or not x.is_nested or x.lengths() is None:
        return eager
    if any(y.is_nested for y in tensors(eager)) or len(tensors((sample.args, sample.kwargs))) > 0:
        return eager
    values = torch.cat(x.detach().unbind())
    packed = torch.nested.nested_tensor_from_jagged(values, lengths=x.lengths())
    return op.op(packed, *sample.args, **sample.kwargs)


def survey(op, stride=1):
    """Fails if any sample gives a wrong answer, whether it is compiled or falls back."""
    function, outcome = op.op, Outcome()

    def fn(args, kwargs):
        return function(*args, **kwargs)

    whole = None
    for number, sample in enumerate(op.sample_inputs("cpu", torch.float32)):
        if number % stride:
            continue
        args = ((sample.input, *sample.args), sample.kwargs)
        try:
            torch.manual_seed(number)
            want = rows(right_answer(op, sample, fn(*args)))
        except Exception:
            continue
        if outcome.samples % 16 == 0:  # so that most calls are replays, and traces stay few
            whole = pliant.compile(fn, fullgraph=True)
        outcome.samples += 1
        torch.manual_seed(number)
        try:
            got = whole(*args)
        except pliant.CaptureError as error:
            outcome.refusals.append(str(error))
            got = pliant.compile(fn)(*args)
        message = lambda text, name=sample.name: f"{name}: {text}"  # noqa: E731
        torch.testing.assert_close(
            rows(got), want, rtol=2e-4, atol=2e-4, equal_nan=True, msg=message
        )
    return outcome
