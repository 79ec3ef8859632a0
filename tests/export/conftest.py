import pytest

import jitloom as jt


@pytest.fixture
def on_reference():
    """An export does not depend on the device, so these tests compile nothing."""
    with jt.flag_scope(device="reference"):
        yield
