import pytest

import jitloom as jt


@pytest.fixture
def on_reference():
    """For wide tables of a front end's behaviour, which need no compiler."""
    with jt.flag_scope(device="reference"):
        yield
