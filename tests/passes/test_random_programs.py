import os

import pytest

from random_programs import check_program

PROGRAMS = 10_000 if os.environ.get("PLIANT_TEST_ALL") else 300


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program_matches_eager(seed):
    check_program(seed)
