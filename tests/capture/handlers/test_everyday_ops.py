"""`out=`, conjugates, `.data`, packed sequences and spectra."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import pliant
from harness import assert_call_matches, assert_same, check, randn

SIZES = (3, 1, 6)


def test_out_arguments():
    def fn(x, table, best, where):
        torch.mul(x, 2, out=table)
        torch.max(table, 1, out=(best, where))
        return torch.add(table, 1, out=table), torch.cumsum(x, 0, out=x.new_empty(0))

    calls = [(randn(n, 4), randn(4, n).t(), randn(n), torch.zeros(n).long()) for n in SIZES]
    check(fn, *calls)


@pytest.mark.filterwarnings("ignore:An output with one or more")
def test_an_out_argument_of_another_size_is_left_to_eager():
    compiled, out = pliant.compile(lambda x, out: torch.neg(x, out=out)), torch.zeros(3)
    compiled(torch.ones(3), out)
    with pytest.warns(pliant.FallbackWarning):
        compiled(torch.ones(2), out)
    assert out.tolist() == [-1, -1]


def test_a_conjugate():
    def fn(a, b):
        return (torch.fft.fft(a) * torch.fft.fft(b).conj()).real * 2

    check(fn, *((randn(2, n, grad=True), randn(2, n, grad=True)) for n in (4, 7)), tolerance=1e-4)


def write_after_conj(z):
    view = z.conj()
    z.mul_(2)
    return view * 1


@pytest.mark.parametrize("fn", [torch.conj, write_after_conj, lambda z: z.conj().add_(1j) * 1])
def test_a_conjugate_that_could_be_told_from_a_copy_is_left_to_eager(fn):
    with pytest.warns(pliant.FallbackWarning, match="conj"):
        assert_call_matches(pliant.compile(fn), fn, (torch.randn(3, dtype=torch.cfloat),))


def test_assigning_to_data():
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-0.3, 0.3) * 0.9
            return super().forward(x)

    model = Clamped(4, 3)
    plain, compiled = copy.deepcopy(model), pliant.compile(model, fullgraph=True)
    for rows in SIZES:
        x, old = randn(rows, 4, grad=True), model.weight.data
        kept = old.clone()
        found = [torch.autograd.grad(m(x).sum(), [x, m.weight]) for m in (compiled, plain)]
        assert_same((found[0], model.weight, old), (found[1], plain.weight, kept))
    assert pliant.stats(compiled).captures == 1


def test_packed_sequences():
    class Encoder(nn.LSTM):
        def forward(self, x, lengths):
            packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            steps, last = super().forward(packed)
            return rnn.pad_packed_sequence(steps, batch_first=True)[0], last

    lengths = [(3, 5, 2), (4, 1), (2, 6, 6, 3)]
    calls = [(randn(len(ns), max(ns), 3), torch.tensor(ns)) for ns in lengths]
    check(Encoder(3, 4), *calls, tolerance=1e-4, captures=2)  # the first starts again


def test_a_short_time_transform_and_back():
    window = torch.hann_window(16)

    def fn(wave):
        frames = torch.stft(wave, 16, 4, window=window, return_complex=True)
        return torch.istft(frames * 2, 16, 4, window=window, length=wave.size(1))

    check(fn, (randn(2, 40),), (randn(3, 57),), tolerance=1e-4)


@torch.no_grad()
def test_batch_norm_of_an_empty_vector_has_no_channels():
    compiled = pliant.compile(torch.nn.functional.batch_norm)
    for _ in range(2):
        assert compiled(*torch.ones(3, 0)).shape == (0,)


def test_a_cumulative_average_in_batch_norm():
    model = nn.BatchNorm1d(4, momentum=None)
    plain, compiled = copy.deepcopy(model), pliant.compile(model, fullgraph=True)
    for rows in (3, 6, 2, 5):
        x = randn(rows, 4)
        assert_same((compiled(x), model.state_dict()), (plain(x), plain.state_dict()), 1e-5)
    assert pliant.stats(compiled).compiles == 1


@pytest.mark.parametrize("order", [1, torch.inf])
def test_whether_an_empty_norm_has_a_history_depends_on_which_size_is_zero(order):
    def fn(x):
        return torch.linalg.norm(x, order)

    compiled = pliant.compile(fn, fullgraph=True)
    for shape in [(3, 4), (0, 0), (0, 3), (3, 0), (0, 2), (2, 0)]:
        assert_call_matches(compiled, fn, (randn(*shape, grad=True),))
