"""Makes `import torch` give jitloom. `jitloom alias remove torch` removes an installed copy."""

from typing import TYPE_CHECKING

from jitloom._alias import redirect

if TYPE_CHECKING:
    from jitloom.torch import *  # noqa: F403

if __name__ == "torch":
    redirect(__name__)
