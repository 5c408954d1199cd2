"""The fixture that every test runs under can fail."""

import time
from unittest import mock

import pytest
import torch

import pliant
import served


def test_a_compile_that_does_nothing_fails():
    with (
        mock.patch.object(pliant, "compile", lambda model, **_: model),
        served.by_plans(),
        pytest.raises(TypeError, match=r"what pliant\.compile returned"),
    ):
        pliant.compile(torch.sin)


def test_an_eager_call_that_the_test_does_not_expect_fails():
    compiled = pliant.compile(lambda: time.time())
    with pytest.warns(pliant.FallbackWarning):
        compiled()
    with pytest.raises(AssertionError, match="1 calls ran eagerly"), served.by_plans():
        compiled()
    with pytest.warns(pliant.FallbackWarning):  # for the fixture around this test
        pliant.compile(compiled)()
