"""Runs torch's own table of ops through pliant, and notes how each entry fares."""

import dataclasses
import random
import re
import sys
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as table
from torch.utils._pytree import tree_map_only

import pliant
from harness import assert_call_matches, tensors, twin

SAMPLES = 10
# Looser than a single op needs, because sums are taken in another order than eager's.
TOLERANCES = {
    torch.float32: 2e-4,
    torch.float64: 1e-9,
    torch.bfloat16: 4e-2,
    torch.float16: 5e-3,
    torch.int64: None,  # exact, or the default of a float result
    torch.uint8: None,
    torch.bool: None,
}
# What these return is whatever the memory held, so only the rest of a result is compared.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "resize_", "resize_as_"}
UNINITIALIZED |= {"new_empty", "new_empty_strided"}
# Repeating values makes their arguments invalid, or all but singular. They count as not reused.
NOT_RESCALED = {"nn.functional.embedding_bag", "linalg.householder_product"}
# Torch's own kernels for these end the process at size 0.
NOT_SHRUNK = {"native_batch_norm", "_native_batch_norm_legit", "nn.functional.pdist"}
NOT_SHRUNK |= {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}
# The float32 entries that are not captured whole. Each falls back to eager.
REFUSED = {
    "sparse.sampled_addmm": "it takes a sparse tensor",
    "sparse.mm.reduce": "it takes a sparse tensor",
    "to_sparse": "it makes a sparse tensor",
    "resize_": "it changes the size of a tensor's memory",
    "resize_as_": "it changes the size of a tensor's memory",
    "as_strided": "its backward writes through as_strided",
    "as_strided.partial_views": "its backward writes through as_strided",
    "linalg.eig": "its backward raises for all but special gradients",
}
# What becomes of each size above 1.
CHANGES = {"larger": (lambda n: 2 * n, lambda n: n + 3), "tiny": (lambda n: 1, lambda n: 0)}


@dataclasses.dataclass
class Outcome:
    runs: bool = False  # eager can run some sample
    refusal: str = ""  # the first, if any sample was refused
    library_calls: int = 0  # the most that any sample needed
    gpu_kernels: bool = False  # some plan has one
    plans: str = ""  # of all samples, forward and backward
    # Why the first sample that cost a compile did so, when made larger and when made tiny.
    recompiled: dict[str, str] = dataclasses.field(default_factory=dict)


def unseeded():
    """The table reseeds the generator inside its random ops. The tests do so around each call."""
    return mock.patch.object(table, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))


def rescaled(args, change):
    """The same call with each size above 1 changed. Values repeat, so indices stay in range."""

    def stretch(x):
        y = x.detach()
        for dim, size in enumerate(x.shape):
            if size > 1:
                y = y.index_select(dim, torch.arange(change(size)) % size)
        order = sorted(range(x.dim()), key=lambda d: -x.stride(d))
        layout = torch.empty_permuted(y.shape, order, dtype=x.dtype)
        return layout.copy_(y).requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, stretch, args)


def eager_runs(fn, args):
    try:
        result = fn(*twin(args))
        outputs = [y for y in tensors(result) if y.requires_grad]
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    except Exception:
        return False
    return True


def in_scalar_loop(op, sample):
    """Where a quotient overflows, torch's vector loop gives NaN for a remainder and its scalar loop
    gives the exact one. A stepped divisor makes eager use the latter."""
    if op.name in ("fmod", "remainder") and torch.is_tensor(b := sample.args[0]):
        is_tiny = b.is_floating_point() and ((b != 0) & (b.abs() < 1e-30)).any()
        stepped = torch.stack([b.detach()] * 2, -1)[..., 0].requires_grad_(b.requires_grad)
        return (stepped if is_tiny else b,)
    return sample.args


def survey(op, dtype, rescale=False, explains=False, device="cpu"):
    """Fails if any call differs from eager's. Every call compared is a run of a plan."""
    function, blank = op.op, op.name in UNINITIALIZED

    def fn(args, kwargs):
        result = function(*args, **kwargs)
        return torch.zeros_like(result) if blank else result

    grad = op.supports_autograd and dtype in (torch.float32, torch.float64)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=grad))
    outcome, tolerance = Outcome(), TOLERANCES[dtype]
    outcome.recompiled = dict.fromkeys(CHANGES, "not tried") if op.name in NOT_RESCALED else {}
    if op.name in NOT_SHRUNK:
        outcome.recompiled["tiny"] = "not tried"
    with unseeded():
        compiled = pliant.compile(fn, fullgraph=True)
        for sample in random.Random(0).sample(samples, min(len(samples), SAMPLES)):
            args = ((sample.input, *in_scalar_loop(op, sample)), sample.kwargs)
            if device != "cpu" and not eager_runs(fn, args):
                continue  # on a GPU, that may end the process
            try:
                before = pliant.stats(compiled).eager_calls
                if assert_call_matches(compiled, fn, moved(args, device), tolerance):
                    continue
                assert pliant.stats(compiled).eager_calls == before
                outcome.runs = True
                calls = pliant.stats(compiled).library_calls
                outcome.library_calls = max(outcome.library_calls, calls)
                if rescale and len(outcome.recompiled) < len(CHANGES):
                    kinds = [kind for kind in CHANGES if kind not in outcome.recompiled]
                    outcome.recompiled |= try_other_sizes(fn, args, tolerance, kinds, device)
            except pliant.CaptureError as error:
                outcome.runs = True
                outcome.refusal = outcome.refusal or str(error)
    outcome.plans = pliant.explain(compiled) if explains else ""
    outcome.gpu_kernels = device != "cpu" and "on gpu for" in pliant.explain(compiled)
    return outcome


def moved(args, device):
    """Also those arguments that name a device."""
    if device == "cpu":
        return args
    positional, keywords = twin(args, device)
    return positional, keywords | ({"device": device} if "device" in keywords else {})


def enlarged(fn, args):
    """The same call on some thousands of elements, unless its result would be huge."""
    largest = max(tensors(args), key=torch.numel, default=torch.empty(0))
    if largest.numel() < 2:
        return []
    factor = int((6000 / largest.numel()) ** (1 / sum(n > 1 for n in largest.shape)) / 4 + 1) * 4
    other = rescaled(args, lambda n: n * factor)
    try:
        results = fn(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), other))
    except Exception:
        return []
    return [other] if sum(y.numel() for y in tensors([other, results])) < 300_000 else []


def try_other_sizes(fn, args, tolerance, kinds, device):
    compiled = pliant.compile(fn, fullgraph=True)
    compiled(*twin(moved(args, device)))
    causes = {}
    for kind in kinds:
        before = pliant.stats(compiled)
        others = [rescaled(args, change) for change in CHANGES[kind]]
        if kind == "larger" and device != "cpu" and before.library_calls == 0:
            others += enlarged(fn, args)
        for other in others:
            if eager_runs(fn, other):
                assert_call_matches(
                    compiled, fn, moved(other, device), tolerance and 10 * tolerance
                )
        after = pliant.stats(compiled)
        assert after.eager_calls == before.eager_calls
        if after.compiles > before.compiles:
            text = pliant.explain(compiled)
            causes[kind] = text[text.rfind("captured because") :][:300]
    return causes


def sweep(op, dtype):
    """How an op of one operand differs from eager over its domain, at the default tolerance."""
    low, high = op.domain
    x = torch.linspace(-20 if low is None else low, 20 if high is None else high, 1001).to(dtype)
    fn = lambda x: op.op(x, **op.sample_kwargs("cpu", dtype, x)[0])  # noqa: E731
    try:
        assert_call_matches(pliant.compile(fn), fn, (x,))
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def report(name):
    """Surveys the entries of torch's `op_db` that have this name, in each dtype."""
    pliant._C.set_debug_options(verify=True, reference=False)
    entries = [op for op in table.op_db if name in (op.name, op.name.rpartition(".")[2])]
    if not entries:
        sys.exit(f"op_db has no entry named {name}")
    for op in entries:
        for dtype in (each for each in TOLERANCES if each in op.supported_dtypes("cpu")):
            outcome = survey(op, dtype, rescale=dtype is torch.float32, explains=True)
            calls = sorted(set(re.findall(r"^ +library ([\w:. ]+)", outcome.plans, re.M)))
            verdict = f"samples equal eager; library calls: {', '.join(calls) or 'none'}"
            print(
                op.full_name, dtype, outcome.refusal or (verdict if outcome.runs else "no sample")
            )
            for kind, cause in outcome.recompiled.items():
                print(f"  at {kind} sizes:", *cause.split("guards:")[0].split())
            if isinstance(op, table.UnaryUfuncInfo) and (difference := sweep(op, dtype)):
                print("  over its domain:", difference)


if __name__ == "__main__":
    report(sys.argv[1])
