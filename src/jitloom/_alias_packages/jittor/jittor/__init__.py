"""Makes `import jittor` give jitloom. `jitloom alias remove jittor` removes an installed copy."""

from typing import TYPE_CHECKING

from jitloom._alias import redirect

if TYPE_CHECKING:
    from jitloom import *  # noqa: F403

if __name__ == "jittor":
    redirect(__name__)
