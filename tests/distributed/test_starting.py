"""A rank that fails while the job is still forming."""

import pytest


@pytest.mark.parametrize(
    ("when", "message"), [("after", "Rank 1 of 2 has failed"), ("before", "every_rank_to_start")]
)
def test_a_failure_around_the_import_ends_the_job(launch, is_open_mpi, when, message):
    seconds = "2" if when == "before" else "200"
    output = launch(2, "failing_early.py", when, fails=True, JITLOOM_MPI_START_SECONDS=seconds)
    assert "no such data" in output
    assert message in output or (is_open_mpi and when == "before")  # whose launcher notices
