"""What `save` writes, what it refuses, and what `load` makes of a bad file."""

import contextlib
import enum
import os
import re
import resource
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn
from reloading import reloaded


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.pliant"


def traced(fn, *args, **options):
    compiled = pliant.compile(fn, **options)
    compiled(*args or [randn(4, 3)])
    return compiled


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.scale = 1.0

    def forward(self, x):
        return self.layers(x) * self.scale


def test_state_is_fixed_as_it_is_when_saved():
    module, x = Scaled(), randn(6, 3)
    compiled = traced(module)
    module.eval()
    with pytest.raises(pliant.SaveError, match=r"training should be True, and is False.*Call it"):
        reloaded(compiled)
    for module.scale in (2.0, 3.0):  # which makes it a variable
        compiled(x)
    module.scale = 5.0
    module.layers[0].weight.data += 1
    model, want = reloaded(compiled), module(x).detach()
    module.scale = 7.0
    module.layers[0].weight.data += 1
    assert_same(model(x), want)
    assert "trace 2" not in pliant.explain(model)
    module.double()
    with pytest.raises(pliant.SaveError, match="has another dtype"):
        reloaded(compiled)


def test_written_weights_belong_to_the_loaded_model(file):
    total = torch.zeros(3)
    pliant.save(traced(lambda x: total.add_(x.sum(0)) + 0, torch.zeros(1, 3)), file)
    before, (first, second) = file.read_bytes(), (pliant.load(file), pliant.load(file))
    assert [first(torch.ones(n, 3))[0].item() for n in (2, 5)] == [2, 7]
    assert second(torch.ones(1, 3))[0] == 1 and not total.any() and file.read_bytes() == before


def test_weights_are_mapped_once_and_only_as_far_as_they_are_read(file):
    flat, unread = randn(100_000), nn.Parameter(randn(100, 1000))
    a, b = flat[50_000:51_000], flat[50_500:51_500].view(10, 100).t()

    def tied(x):
        return x + b.sum() * unread.size(0), a, b

    pliant.save(traced(tied), file)
    assert file.stat().st_size < 10_000
    got = pliant.load(file)(x := randn(2, 3))  # the results outlive the model
    assert_same(got, tied(x))
    assert got[2].data_ptr() - got[1].data_ptr() == 2000 and got[2].stride() == b.stride()
    mappings = re.findall(r"(\w+)-(\w+) .* (/.*)", Path("/proc/self/maps").read_text())
    holders = [
        name for low, high, name in mappings if int(low, 16) <= got[1].data_ptr() < int(high, 16)
    ]
    assert holders == [str(file)]
    del got
    assert str(file) not in Path("/proc/self/maps").read_text()


def test_as_strided_finds_all_of_a_weights_storage():
    part = torch.arange(10.0)[4:6]
    model = reloaded(traced(lambda x: x + part.as_strided((3,), (4,), 0)))
    assert model(torch.zeros(1, 3)).tolist() == [[0, 4, 8]]


def test_a_form_of_call_that_has_lost_its_traces_is_pointed_out():
    module = Scaled()
    compiled = traced(module)
    module.eval()
    compiled(x=randn(2, 3))
    with pytest.warns(UserWarning, match="leaves out a trace.*training should be True"):
        assert reloaded(compiled)(x=randn(5, 3)).shape == (5, 3)


def test_every_way_of_compiling_a_module_is_saved():
    class Decorated(nn.Linear):
        @pliant.compile
        def forward(self, x):
            return super().forward(x)

    x, hooked, decorated = randn(7, 3), nn.Linear(3, 2), Decorated(3, 2)
    hooked.register_forward_hook(lambda module, args, result: result.exp())
    by_forward = pliant.compile(nn.Linear(3, 2))
    by_forward.forward(randn(4, 3))
    decorated(randn(4, 3))
    in_place = traced(nn.Linear(3, 2), inplace=True)
    for compiled in (traced(hooked), by_forward, decorated.forward, in_place):
        assert_same(reloaded(compiled)(x), compiled(x).detach())
    in_place.register_forward_hook(lambda module, args, result: result.exp())
    with pytest.raises(pliant.SaveError, match=r"test_saving.py:\d+: this hook runs natively"):
        reloaded(in_place)


def test_quantized_weights_are_saved():
    quantization = pytest.importorskip("torchao.quantization")
    network = nn.Sequential(nn.Linear(64, 32)).requires_grad_(False)
    quantization.quantize_(network, quantization.Int8WeightOnlyConfig())
    compiled = traced(network, randn(4, 64), fullgraph=True)
    assert_same(reloaded(compiled)(x := randn(9, 64)), network(x), 1e-4)


def test_equal_models_give_equal_files(tmp_path):
    for name in "ab":
        torch.manual_seed(0)
        pliant.save(traced(Scaled().eval()), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@torch.library.custom_op("saving::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


log, counts = [], {"calls": 0}


def sleeps(x):
    time.sleep(0)
    return x + 1


def sleeps_behind_a_branch(x):
    time.sleep(0) if x.abs().sum() > 0 else None
    return x + 1


def prints(x):
    print(end="x")
    return x + 1


def warns(x):
    warnings.warn("old", DeprecationWarning, stacklevel=1)
    return x + 1


def appends(x):
    log.append(1)
    return x + 1


def counts_calls(x):
    counts["calls"] += 1
    return x + 1


def hooks_a_result(x):
    (y := x * 2).register_hook(abs)
    return y


def hooks_an_input(x):
    x.register_hook(abs)
    return x * 2


def calls_python(x):
    return double(x.detach())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("fn", "what"),
    [
        (sleeps, "runs eagerly"),
        (sleeps_behind_a_branch, "runs eagerly"),
        (prints, "effect in Python"),
        (warns, "effect in Python"),
        (appends, "changes log"),
        (counts_calls, "changes counts"),
        (hooks_a_result, "adds a hook"),
        (hooks_an_input, "adds a hook"),
        (calls_python, "saving::double is an operator that is written in Python"),
    ],
)
def test_what_needs_python_is_refused_by_its_line(fn, what, file):
    falls_back = pytest.warns(pliant.FallbackWarning)
    with falls_back if "eagerly" in what else contextlib.nullcontext():
        compiled = traced(fn, randn(2, 3, grad=True))
        compiled(randn(3, 3, grad=True))
    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(
        pliant.SaveError, match=rf"save {fn.__name__}: \S*saving.py:{line}: .*{what}"
    ):
        pliant.save(compiled, file)
    assert not list(file.parent.iterdir())


Pooling = enum.Enum("Pooling", "SUM MEAN")


class Tagged(torch.Tensor):
    pass


def circular(x):
    items = [x + 1]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("fn", "argument", "what"),
    [
        (lambda x: (x + 1, {1, 2}), randn(2), "returns a set"),
        (lambda x: (x + 1, x.dtype), randn(2), "returns torch.float32"),
        (lambda x: (x + 1).numpy(), randn(2), "such as an array"),
        (circular, randn(2), "contains itself"),
        (lambda f: f(torch.ones(2)), torch.sin, "depends on f being"),
        (lambda how: torch.ones(2) * (how is Pooling.SUM), Pooling.SUM, "may compare how with"),
        (lambda how: torch.ones(2) * (how is Pooling.SUM), Pooling.MEAN, "may compare how with"),
        (lambda x: x.size(0), randn(2).as_subclass(Tagged), "x is of a tensor subclass"),
        (lambda x: {"on": x.device}, randn(2), "returns device.*, inside a dict"),
        (lambda table: table.pop("x") + 1, {"x": randn(2)}, "changes table"),
    ],
)
def test_what_has_no_place_in_a_file_is_refused(fn, argument, what):
    with pytest.raises(pliant.SaveError, match=what):
        reloaded(traced(fn, argument))


def test_what_only_the_backward_or_a_warning_of_torchs_needs_is_no_obstacle():
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x / 2)
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    model = reloaded(traced(lambda x: Halved.apply(x).std(0), randn(4, 3, grad=True)))
    assert_same(model(x := randn(9, 2)), (x / 2).std(0))
    with pytest.warns(UserWarning, match="Implicit dimension"):
        compiled = traced(nn.Softmax())
    assert_same(reloaded(compiled)(x), x.softmax(1))


def test_nothing_to_save(file):
    with pytest.raises(pliant.SaveError, match=r"no trace. Call it first"):
        pliant.save(pliant.compile(nn.ReLU()), file)
    with pytest.raises(TypeError, match="not ReLU"):
        pliant.save(nn.ReLU(), file)


def test_a_write_that_fails_leaves_the_old_file(file):
    pliant.save(traced(nn.ReLU()), file)
    old, large = file.read_bytes(), traced(nn.Linear(3, 100_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large.*model.pliant"):
            pliant.save(large, file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert file.read_bytes() == old and list(file.parent.iterdir()) == [file]


def test_saving_again_keeps_the_link_the_mode_and_the_model_that_is_loaded(file):
    first, link = nn.Linear(3, 2).requires_grad_(False), file.with_name("caf\udce9 $x")
    pliant.save(traced(first), file)
    file.chmod(0o600)
    link.symlink_to(file)
    model = pliant.load(link)
    pliant.save(traced(nn.ReLU()), str(link))
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert_same([model(x := randn(5, 3)), pliant.load(file)(x)], [first(x), x.relu()])


def test_paths_that_cannot_be_used(tmp_path):
    compiled, pipe = traced(nn.ReLU()), tmp_path / "pipe"
    os.mkfifo(pipe)
    for path in (tmp_path / "absent/model.pliant", tmp_path, pipe):
        with pytest.raises(OSError, match=re.escape(str(path))):
            pliant.save(compiled, path)
        with pytest.raises((FileNotFoundError, pliant.LoadError), match=re.escape(str(path))):
            pliant.load(path)
    with pytest.raises(ValueError, match="null byte"):
        pliant.load("a\0b")


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda whole: b"", "it is empty"),
        (lambda whole: whole[:-1], "it is cut short"),
        (lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]), "it is damaged"),
        (lambda whole: whole[:16] + b"\x07" + whole[17:], "it is of format version 7"),
        (lambda whole: whole.replace(b"\n", b"\r\n"), "it is not a saved model"),
    ],
)
def test_a_bad_file_is_named(file, damage, why):
    pliant.save(traced(nn.Linear(3, 2)), file)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(pliant.LoadError, match=f"cannot load {re.escape(str(file))}: {why}"):
        pliant.load(file)


def test_an_operator_of_a_library_is_saved_by_name(file):
    """One that is written in C++, which torch has outside `aten`."""
    packed = torch.ops.quantized.embedding_bag_byte_prepack(randn(5, 4))
    unpack = torch.ops.quantized.embedding_bag_byte_unpack
    pliant.save(traced(lambda x: unpack(x) + 1, packed), file)
    assert_same(pliant.load(file)(packed[:2]), unpack(packed[:2]) + 1)
    assert "quantized::embedding_bag_byte_unpack" in pliant._saving.describe(file)
