import pytest

import jitloom as jt


@pytest.fixture
def on_reference():
    """What a capture means does not depend on the device, so most tests compile nothing."""
    with jt.flag_scope(device="reference"):
        yield
