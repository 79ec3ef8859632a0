"""What only Open MPI shows. `make test-open-mpi` runs the other jobs under it too."""

import pytest

from jitloom._engine.backends.host import usable_cpus


def test_its_default_binding_leaves_no_core_idle(launch, is_open_mpi, monkeypatch):
    if not is_open_mpi or usable_cpus() < 2:
        pytest.skip("This needs Open MPI and two cores.")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert f"from 1 to {usable_cpus()} cores" in launch(1, "binding.py")
    assert "from 1 to 1 cores" in launch(1, "binding.py", OMP_NUM_THREADS="1")


@pytest.mark.slow
def test_more_elements_than_an_int_counts(launch):
    assert launch(2, "beyond_int32.py").count("finished") == 2
