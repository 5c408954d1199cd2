"""`print`, logging and strings give each call's own values, at no cost in compiles."""

import dataclasses
import io
import logging
import sys

import numpy as np
import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, check, randn, twin

LOG = logging.getLogger("a.model")
WEIGHT, ARRAY = nn.Parameter(torch.ones(2)), np.arange(3)


@dataclasses.dataclass
class Point:
    x: torch.Tensor
    n: int


def overwrites(x):
    y, sizes = x + 1, [len(x)]
    print(y, sizes)
    sizes.append(0)
    print(y.zero_(), sizes)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: print("shape", x.shape, len(x), x, sep="|", end="!", flush=True),
        lambda x: print(f"{len(x):03} rows, mean {x.mean():.2f}, {x.sum().item()!r:>30} {x}"),
        lambda x: print("%d %s" % (len(x), x.max()) + str(x.shape), file=sys.stderr),  # noqa: UP031
        lambda x: print("{:.1f}".format(x.sum()), ", ".join([repr(x), "a"])),  # noqa: UP032
        lambda x: print({"a": [x, (len(x), None)]}, x.max(0), Point(x, len(x)), ARRAY),
        lambda x: print(WEIGHT, x.sin() * WEIGHT[0], x.detach().requires_grad_()),
        lambda x: print(sys.stdout.write("written\n")),
        overwrites,
    ],
)
def test_print(fn, capsys):
    compiled = pliant.compile(fn, fullgraph=True)
    for rows in (3, 1, 40):
        x, outputs = torch.arange(rows) / 4, []
        for function in (compiled, fn):
            function(x)
            outputs.append(capsys.readouterr())
        assert outputs[0] == outputs[1]
    assert pliant.stats(compiled).captures == 1


def test_only_the_side_that_is_taken_prints(capsys):
    @pliant.compile(fullgraph=True)
    def fn(x):
        print("start", end=" ")
        print("up" if x.sum() > 0 else "down")

    for sign in (1, -1, 1, -1):
        fn(torch.ones(2) * sign)
    assert capsys.readouterr().out == "start up\nstart down\n" * 2


def test_a_stream_of_the_programs_own():
    class Counter:
        count = 0

        def write(self, text):
            self.count += 1

    def fn(x, stream, counter):
        stream.write(f"{len(x)};")
        print(x, file=counter)
        return counter.count > 0

    compiled, stream = pliant.compile(fn, fullgraph=True), io.StringIO()
    assert all(compiled(randn(n), stream, Counter()) for n in (2, 5, 0))
    assert (stream.getvalue(), pliant.stats(compiled).captures) == ("2;5;0;", 1)


def test_a_string_can_be_returned():
    check(lambda x: (f"{len(x)} rows", type(f"{len(x)}")), (randn(2),), (randn(11),))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: {"n2": x, "n11": -x}[f"n{len(x)}"],
        lambda x: x * len(str(len(x))),
        lambda x: x if f"{len(x)}" == "2" else -x,
        lambda x: getattr(x, f"log{2 if len(x) == 2 else len(x) - 1}")(),
        lambda x: x * str(ValueError(f"{len(x)}")).count("1"),
        lambda x: x * repr([Point(None, len(x))]).count("1"),
        lambda x: x * ("1" in f"{len(x)}"),
    ],
)
def test_looking_into_a_string_guards_it(fn):
    compiled = pliant.compile(fn, fullgraph=True)
    for x in (randn(2), randn(11), randn(2)):
        assert_same(compiled(x), fn(x))


def test_looking_into_the_text_of_a_tensor_falls_back():
    compiled = pliant.compile(lambda x: "nan" in str(x))
    with pytest.warns(pliant.FallbackWarning, match="looks into a string"):
        assert [compiled(torch.tensor([v])) for v in (1.0, torch.nan)] == [False, True]


def test_logging(caplog):
    def fn(x):
        LOG.info("%d rows, sum %.1f", len(x), x.sum(), extra={"rows": len(x)})
        logging.getLogger("a.model").debug(f"hidden {x}")
        logging.warning(f"largest {x.max().item()}")
        return x + 1

    def records(function, x):
        caplog.clear()
        function(*twin((x,)))
        fields = ("name", "levelno", "pathname", "lineno", "funcName", "msg", "message")
        return [[getattr(r, f) for f in fields] + [vars(r).get("rows")] for r in caplog.records]

    compiled = pliant.compile(fn, fullgraph=True)
    for level, count, captures in [(logging.INFO, 2, 1), (logging.DEBUG, 3, 2)]:
        with caplog.at_level(level, "a.model"):
            for x in (torch.arange(3.0), torch.arange(7.0)):
                assert records(compiled, x) == records(fn, x)
                assert len(caplog.records) == count
        assert pliant.stats(compiled).captures == captures
