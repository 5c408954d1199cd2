"""The places where torch's C++ takes another path for a traced tensor than for a plain one.

They are the functions of libtorch that call `isTensorSubclassLike` or one of its siblings, and
`one_hot`, which tests the same keys itself. Left out are the `_jvp` formulas, since forward-mode
gradients fall back.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import pliant
from harness import assert_call_matches, check, randn


def labels(x):
    return torch.arange(len(x)) % x.size(1)


def rows(x):
    return torch.arange(len(x)) // 2


def gram(x):
    return x.mT @ x + torch.eye(x.size(1)) * torch.arange(1, x.size(1) + 1)


def ctc_loss(x):
    lengths = torch.full((1,), len(x)), torch.ones(1, dtype=torch.long)
    return F.ctc_loss(x.log_softmax(1)[:, None], torch.ones(1, 1, dtype=torch.long), *lengths)


def math_attention(x):
    return F.scaled_dot_product_attention(x, x, x, x[:, :1] * 2)


# From the function in torch to a program that reaches it.
PATHS = {
    # A handler or a library call stands in for these.
    "one_hot": lambda x: F.one_hot((x > 0).long().t(), 2),
    "evenly_distribute_backward": lambda x: x.relu().max() + x.relu().min() + x.median(),
    "max_pool1d": lambda x: F.max_pool1d(x.detach().t()[None], 2),
    "linear": lambda x: F.linear(x[None].expand(2, -1, -1), x, x[:, :1]),
    "_matmul_impl": lambda x: x[None] @ torch.stack([x, x]).mT,
    "reshape_symint": lambda x: x.t().reshape(-1) * 2,
    "quantile_compute": lambda x: x.quantile(0.3, 0),
    "linalg_eigvals": lambda x: torch.linalg.eigvals(gram(x)).real.sort().values,
    "linalg_eigvalsh": lambda x: torch.linalg.eigvalsh(gram(x)),
    "linalg_svdvals": torch.linalg.svdvals,
    "_scaled_dot_product_attention_math": math_attention,
    # These derivatives run on plain tensors, inside a library call.
    "aminmax_backward": lambda x: sum(x.aminmax()),
    "prod_backward": lambda x: x.relu().prod(1),
    "cumprod_backward": lambda x: x.relu().cumprod(1),
    "cummaxmin_backward": lambda x: x.cummax(0).values,
    "take_backward": lambda x: x.take(rows(x) - 1),
    "trace_backward_symint": torch.trace,
    "masked_select_backward": lambda x: x.masked_select(x > 0),
    "linalg_det_backward": lambda x: gram(x).det(),
    "linalg_eig_backward": lambda x: torch.linalg.eig(gram(x)).eigenvalues.real.sum(),
    "householder_product_backward": lambda x: torch.linalg.householder_product(x, x[0]),
    "differential_analytic_matrix_function": lambda x: (gram(x) / 50).matrix_exp(),
    "_embedding_bag_backward_symint": lambda x: F.embedding_bag(rows(x)[None], x),
    "binary_cross_entropy_target_backward": lambda x: F.binary_cross_entropy(
        x.sigmoid(), x.cos().abs()
    ),
    # These only make a new tensor where eager writes into one of its own, of the same sizes.
    "index_backward": lambda x: x[rows(x)],
    "index_select_backward_symint": lambda x: x.index_select(0, rows(x)),
    "gather_backward": lambda x: x.gather(1, labels(x)[:, None]),
    "value_selecting_reduction_backward_symint": lambda x: x.max(1).values,
    "masked_fill_backward": lambda x: x.masked_fill(x > 0, x[0, 0]),
    "masked_fill_inplace_if_safe": lambda x: x.relu().norm(dim=1),
    "atan2_backward": lambda x: x.relu().atan2(x.relu() * 2),
    "binary_cross_entropy_with_logits_backward": lambda x: F.binary_cross_entropy_with_logits(
        x, x.sigmoid(), x[0].detach().abs(), pos_weight=x[1].detach().abs()
    ),
    "hinge_embedding_loss": lambda x: F.hinge_embedding_loss(x, x.detach().sign()),
    "margin_ranking_loss": lambda x: F.margin_ranking_loss(x, x.cos(), x.detach().sign()),
    "isclose": lambda x: x.log().isclose(x[0].log(), equal_nan=True),
    "matrix_rank_impl": lambda x: torch.linalg.matrix_rank(x.detach()),
    "accumulate": lambda x: x.t().sin().t() + x * x,
    # These reach the same numbers by ops that read no data.
    "cross_entropy_loss_symint": lambda x: F.cross_entropy(
        x, labels(x), x[0].detach().abs(), ignore_index=1, label_smoothing=0.2
    ),
    "ctc_loss": ctc_loss,
    "resize_output": lambda x: torch.add(x.detach(), 1, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_plan_gives_what_eagers_path_gives(path):
    if path == "aminmax_backward" and torch.__version__ < "2.14":
        pytest.skip(f"torch {torch.__version__}: aminmax has no derivative")
    fn = PATHS[path]
    compiled = pliant.compile(fn, fullgraph=True)
    for shape in [(5, 3), (4, 2), (5, 3), (7, 4)]:
        assert not assert_call_matches(compiled, fn, (randn(*shape, grad=True),), 1e-3)
    assert pliant.stats(compiled).eager_calls == 0


def test_one_hot_checks_its_labels_at_any_number_of_classes():
    batches = [([0, 2], 3), ([0, 3], 3), ([4, 1, 1], 7), ([-1], 2), ([], 4), ([], 0), ([0], 1)]
    check(F.one_hot, *[(torch.tensor(ids, dtype=torch.long), n) for ids, n in batches])


def test_a_constant_for_an_empty_operand_has_no_history():
    empty = [(randn(*sizes, grad=True),) for sizes in [(2, 0, 0), (5, 0, 0), (0, 3, 3)]]
    compiled = check(lambda x: torch.linalg.cond(x), *empty, captures=2)  # for each set of zeros
    assert not compiled(*empty[1]).requires_grad
    assert compiled(randn(2, 3, 3, grad=True)).requires_grad


@pytest.mark.parametrize("op", [torch.linalg.cond, torch.linalg.norm, torch.linalg.matrix_norm])
def test_nor_has_it_after_a_call_with_elements(op):
    compiled = pliant.compile(lambda x: op(x, 2), fullgraph=True)
    for n in (3, 0, 2, 0):
        x = randn(n, n, grad=True)
        assert compiled(x).requires_grad == op(x, 2).requires_grad


def test_one_hot_counts_the_classes():
    batches = [[0, 2], [5], [1, -1], [], [0, 0, 0]]
    check(lambda ids: F.one_hot(ids), *[(torch.tensor(ids, dtype=torch.long),) for ids in batches])


@pytest.mark.parametrize("extreme", [torch.max, torch.min])
def test_an_infinite_gradient_reaches_only_the_extreme(extreme):
    sign = 1 if extreme is torch.min else -1
    values = [[0.0, 1.0, 2.0], [3.0, 0.0, 0.0, 1.0], [1.0, math.nan], [4.0]]
    calls = [((sign * torch.tensor(v)).requires_grad_(),) for v in values]
    check(lambda x: (sign * extreme(x)).sqrt(), *calls)


def test_a_mask_may_not_broadcast_the_scores():
    def fn(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    good, bad = (randn(2, 2, 3, 4), randn(2, 1, 3, 3)), (randn(1, 2, 3, 4), randn(2, 1, 3, 3))
    with sdpa_kernel(SDPBackend.MATH):
        for calls in ([good, bad], [bad, good]):
            compiled = pliant.compile(fn, fullgraph=True)
            raised = [assert_call_matches(compiled, fn, args, 1e-4) for args in calls]
            assert raised == [args is bad for args in calls]
            assert pliant.stats(compiled).eager_calls == 1


def test_a_bias_may_not_broadcast_the_product():
    def fn(x, weight, bias):
        return F.linear(x.transpose(0, 1), weight, bias)

    check(fn, *[(randn(3, n, 4), randn(5, 4), randn(2, 1, 5)) for n in (2, 1, 2)], tolerance=1e-4)
