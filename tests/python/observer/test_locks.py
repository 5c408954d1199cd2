"""Set-up that a lock lets happen once, and hooks that a call adds to modules."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn

LOCK = threading.Lock()


class Lazy(nn.Linear):
    ready = False

    def forward(self, x):
        if not self.ready:
            with LOCK:
                if not self.ready:
                    self.weight.data.mul_(2)
                    self.register_forward_hook(double)
                    self.ready = True
        return super().forward(x)


def double(module, inputs, output):
    return output * 2


def test_set_up_happens_once_on_many_threads():
    model = nn.Sequential(Lazy(4, 3)).requires_grad_(False)
    plain, compiled = copy.deepcopy(model), pliant.compile(model, fullgraph=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compiled, [randn(n, 4) for n in range(8)]))
    plain(randn(1, 4))
    x = randn(9, 4)
    assert_same(compiled(x), plain(x))
    assert_same(pickle.loads(pickle.dumps(model))(x), plain(x))
    assert pliant.stats(compiled).compiles == 2
    assert not LOCK.locked()


def test_a_run_waits_for_the_lock_and_looks_again():
    model = Lazy(4, 3).requires_grad_(False)
    weight, compiled = model.weight.clone(), pliant.compile(model, fullgraph=True)
    with ThreadPoolExecutor(1) as pool:
        with LOCK:
            pending = pool.submit(compiled, torch.eye(4))
            while not pliant.stats(compiled).compiles and not pending.done():
                threading.Event().wait(0.01)
            with pytest.raises(TimeoutError):
                pending.result(0.05)
            model.ready = True
        assert_same(pending.result(), weight.t() + model.bias, 1e-6)


def test_any_other_lock_is_taken_natively():
    seen = []

    def fn(x):
        with LOCK:
            seen.append(len(x))
        return x + 1

    with pytest.warns(pliant.FallbackWarning, match="it takes a lock"):
        assert pliant.compile(fn)(torch.zeros(2)).tolist() == [1, 1]
    assert seen == [2]


def test_a_hook_for_one_call():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())

    def features(x):
        found = []
        with model[0].register_forward_hook(lambda module, inputs, output: found.append(output)):
            return model(x), found

    compiled = pliant.compile(features, fullgraph=True)
    for rows in (3, 1, 0, 5):
        x = randn(rows, 4)
        assert_same(compiled(x), features(x), 1e-5)
    assert pliant.stats(compiled).captures == 1
    assert not model[0]._forward_hooks


def test_a_handle_outlives_the_call():
    model = nn.Identity()
    add = pliant.compile(lambda: model.register_forward_hook(double), fullgraph=True)
    handles = [add() for _ in range(3)]
    assert model(1) == 8
    for _ in range(2):
        handles[1].remove()
        assert model(1) == 4
