"""Ways to look inside: what a flush would run, and how much work the caches have had to do."""

from jitloom.insight._explain import Explanation, KernelReport, explain
from jitloom.insight._stats import Stats, stats
