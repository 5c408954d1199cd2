"""Proves the size engine's rewrite rules for all integers."""

import operator

import pytest
import z3

import pliant


def floordiv(a, n):
    """As the engine defines it. z3 rounds so that the remainder is never negative."""
    a, n = z3.IntVal(0) + a, z3.IntVal(0) + n
    return z3.If(n == 0, 0, z3.If(n > 0, a / n, -a / -n))


def broadcast(a, b):
    return z3.If(a == 1, b, z3.If(b == 1, a, z3.If(a < b, b, a)))


MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "mul", "ne", "le", "lt")},
    **{name: z3.Int(name) for name in "abmn"},
    "floordiv": floordiv,
    "mod": lambda a, n: a - n * floordiv(a, n),
    "min": lambda a, b: z3.If(a < b, a, b),
    "max": lambda a, b: z3.If(a < b, b, a),
    "both": z3.And,
    "broadcast": broadcast,
}
# What the normal forms rely on, besides the table.
LAWS = [
    ("broadcast-commutes", "broadcast(a, b)", "broadcast(b, a)", "True"),
    ("broadcast-joins", "broadcast(broadcast(a, b), m)", "broadcast(a, broadcast(b, m))", "True"),
    ("broadcast-repeats", "broadcast(a, a)", "a", "True"),
    ("common-factor", "le(0, add(mul(a, n), b))", "le(0, add(a, floordiv(b, n)))", "lt(0, n)"),
]


RULES = pliant._C.size_rules() + LAWS


def statement(_name, *texts):
    before, after, condition = (eval(text, dict(MEANINGS)) for text in texts)
    return z3.Implies(condition, before == after)


def refute(rule, lemmas=()):
    solver = z3.Solver()
    solver.set(timeout=120_000)
    solver.add(z3.Not(statement(*rule)), *(statement(*lemma) for lemma in lemmas))
    return solver.check()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule[0])
def test_rule_holds(rule):
    # A rule for remainders follows from the one for quotients, which is proved on its own.
    lemmas = [r for r in RULES if r[0] == "split-quotient"] if rule[1].startswith("mod") else []
    assert refute(rule, lemmas) == z3.unsat


def test_a_rule_without_its_condition_is_refuted():
    rule = next(r for r in RULES if r[0] == "split-quotient")
    assert refute((*rule[:3], "True")) == z3.sat
