import pytest

from benchmarks import chaos


@pytest.mark.slow
def test_a_short_chaos_run_changes_no_token_and_leaks_nothing():
    outcome = chaos.run(blows=12, seed=2)
    assert outcome.reports.total() >= outcome.blows.total() == 12
    assert (outcome.different, outcome.leaks) == ([], [])
