"""A line that cannot be captured costs that line. The code around it is compiled."""

import contextlib
import threading
import time
import traceback

import pytest
import torch
from torch import nn

import pliant
from harness import assert_call_matches, assert_same, randn

TOTAL = 0
SIZES = (3, 1, 0, 8)
compiling = torch.compiler.is_compiling


def run(fn, make=lambda n: (randn(n, 4, grad=True),)):
    """Returns how many graphs were compiled. The second round must need no capture."""
    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        for rows in SIZES:
            assert_call_matches(compiled, fn, make(rows))
    warm = pliant.stats(compiled)
    for rows in (5, 2):
        assert_call_matches(compiled, fn, make(rows))
    assert pliant.stats(compiled).captures == warm.captures, pliant.explain(compiled)
    return warm.compiles


def around_a_clock(x):
    y = x.sin() * 2
    started = time.perf_counter()
    z = (y + x).softmax(1)
    return z + (time.perf_counter() < started), y


def around_a_lock(x, lock=threading.Lock()):  # noqa: B008
    y = x.exp()
    with lock:
        y = y / (y.sum(1, keepdim=True) + 1)
    return y - x


def in_a_loop(x):
    for step in range(5):
        x = x.tanh() + step
        time.sleep(0)
        if step == 1:
            continue
        if step == 3:
            break
        x = x * 2
    else:
        x = -x
    return x.sum(1)


def with_an_early_return(x):
    time.sleep(0)
    if x.dim() == 2:
        return x.cos()
    return x


def inner(x):
    y = x + 1
    time.sleep(0)
    return y * y


def in_a_callee(x):
    y = x.sin()
    z = inner(y)
    return z - y


def with_a_closure(x):
    scale = x.abs().sum() + 1

    def scaled(y):
        return y / scale

    time.sleep(0)
    scale = scale * 2
    return scaled(x)


def with_every_kind_of_parameter(x, /, shift=1.0, *others, gain=3, **named):
    y = x * gain + shift
    time.sleep(0)
    return y * (len(others) + len(named) + 2)


@pytest.mark.parametrize(
    ("fn", "least"),
    [
        (around_a_clock, 2),
        (around_a_lock, 3),
        (in_a_loop, 3),
        (with_an_early_return, 1),
        (in_a_callee, 4),
        (with_a_closure, 2),
        (with_every_kind_of_parameter, 2),
    ],
)
def test_the_other_lines_are_compiled(fn, least):
    assert run(fn) >= least


def test_effects_happen_once_and_in_order(tmp_path, capsys):
    log, path = [], str(tmp_path / "notes")

    def fn(x):
        global TOTAL
        TOTAL += 1
        log.append(("before", compiling()))
        x.add_(1)
        with open(path, "a") as file:
            file.write(f"{x.sum().item()} {len(log)}\n")
        print("after", len(x))
        log.append(("after", compiling()))
        return x + torch.rand(1)

    compiled, start = pliant.compile(fn), TOTAL
    with pytest.warns(pliant.FallbackWarning, match="open"):
        results = [compiled(torch.zeros(n)) for n in (2, 3)]
    torch.manual_seed(0)
    assert_same(results, [torch.ones(n) + torch.rand(1) for n in (2, 3)])
    assert (TOTAL - start, log) == (2, [("before", True), ("after", True)] * 2)
    assert (tmp_path / "notes").read_text() == "2.0 1\n3.0 3\n"
    assert capsys.readouterr().out == "after 2\nafter 3\n"


def test_around_a_disabled_function():
    hidden = torch.compiler.disable(lambda x: x * (1 + compiling()))

    def fn(x):
        y = x.sin()
        y = hidden(y)
        return y.cos()

    assert run(fn) == 2


def test_a_method_keeps_super_and_private_names():
    class Scaled(nn.Linear):
        __gain = 3

        def forward(self, x):
            y = super().forward(x) * self.__gain
            time.sleep(0)
            return super().forward(y.relu())

    assert run(Scaled(4, 4)) == 2


def test_an_error_in_a_piece_names_the_line_and_reaches_the_handler():
    def fn(x, catches):
        with contextlib.suppress(*[RuntimeError] * catches):
            time.sleep(0)
            x = x + 1
            x = x.view(2, -1)
        return x

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        assert compiled(torch.zeros(4), False).tolist() == [[1, 1], [1, 1]]
    assert compiled(torch.zeros(3), True).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="invalid") as error:
        compiled(torch.zeros(5), False)
    last = traceback.extract_tb(error.value.__traceback__)[-1]
    assert (last.name, last.line) == ("fn", "x = x.view(2, -1)")


def test_a_variable_that_is_not_set_raises_eagers_error():
    def fn(x, sets):
        if sets:
            y = x + 1
        time.sleep(0)
        return y * 2

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        assert compiled(torch.ones(()), True) == 4
        with pytest.raises(UnboundLocalError, match="local variable 'y'"):
            compiled(torch.ones(()), False)


def test_code_that_could_tell_is_not_cut():
    def fn(x):
        y = x + 1
        time.sleep(0)
        return y * 2, sorted(locals())

    assert run(fn) == 0


def test_a_file_that_has_changed_is_not_used(tmp_path):
    text = "import time\ndef fn(x):\n    time.sleep(0)\n    return x + 1\n"
    path, names = tmp_path / "edited.py", {}
    exec(compile(text, str(path), "exec"), names)
    path.write_text(text.replace("+ 1", "+ 2"))
    assert run(names["fn"]) == 0


def test_the_warning_has_the_line_the_cause_and_a_remedy():
    line = around_a_clock.__code__.co_firstlineno + 2
    with pytest.warns(pliant.FallbackWarning) as seen:
        pliant.compile(around_a_clock)(randn(2, 4))
    text = str(seen[0].message)
    assert f"test_pieces.py:{line}: " in text
    assert "time.perf_counter" in text
    assert "move that line" in text
