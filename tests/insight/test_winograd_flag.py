import numpy as np

import jitloom as jt


def test_the_flag_changes_the_plan_of_the_same_convolution():
    x = jt.array(np.ones((8, 64, 16, 16), np.float32))
    y = jt.nn.conv2d(x, jt.array(np.ones((64, 64, 3, 3), np.float32)), padding=1)
    for allowed in (1, 0, 1):
        with jt.flag_scope(allow_winograd=allowed):
            assert ("Winograd" in jt.explain(y, device="cpu").html()) == allowed
