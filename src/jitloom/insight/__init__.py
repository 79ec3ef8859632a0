"""Ways to look inside: what a flush would run, and what running it has cost."""

from jitloom.insight._explain import Explanation, KernelReport, explain
from jitloom.insight._profile import KernelProfile, Profile, profile
from jitloom.insight._stats import Stats, stats
