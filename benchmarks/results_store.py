"""The measurements that a benchmark session collects for its report."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np


class ResourceUsage(NamedTuple):
    seconds: float
    peak_bytes: float


class PeerComparison(NamedTuple):
    """The measurements of a case that has both betahat and peer implementations."""

    case_name: str
    betahat: dict[str, ResourceUsage]  # by input format
    peers: dict[str, ResourceUsage]  # by peer name

    @property
    def fastest_peer_name(self):
        return min(self.peers, key=lambda name: self.peers[name].seconds)

    @property
    def speedups(self):
        """The time of the fastest peer divided by betahat's, for each input format."""
        betahat_seconds = np.array([usage.seconds for usage in self.betahat.values()])
        return self.peers[self.fastest_peer_name].seconds / betahat_seconds


class BenchmarkResults:
    """All measurements of a session, in the order in which they were taken.

    Attributes:
        cases: Each measured BenchmarkCase, by name.
        usage: ResourceUsage by case name, then implementation name.
        accuracy: Formatted counts of correct digits by table title, data set name, then library.
        notes: Measurements that belong to no table, as lines of text.
        peer_environment: The versions in the peers' subprocess as text, or None if it is unused.
    """

    def __init__(self):
        self.cases = {}
        self.usage = defaultdict(dict)
        self.accuracy = defaultdict(lambda: defaultdict(dict))
        self.notes = []
        self.peer_environment = None

    def add_measurement(self, case, implementation_name, *, seconds, peak_bytes):
        self.cases[case.name] = case
        self.usage[case.name][implementation_name] = ResourceUsage(seconds, peak_bytes)

    def get_usage(self, case_name, implementation_names):
        """Return the ResourceUsage of those of `implementation_names` that were measured."""
        case_usage = self.usage[case_name]
        return {name: case_usage[name] for name in implementation_names if name in case_usage}

    def list_peer_comparisons(self):
        """Return a PeerComparison for each case on which betahat and a peer were measured."""
        comparisons = []
        for case in self.cases.values():
            betahat_usage = self.get_usage(case.name, case.betahat)
            peer_usage = self.get_usage(case.name, case.peers)
            if betahat_usage and peer_usage:
                comparisons.append(PeerComparison(case.name, betahat_usage, peer_usage))
        return comparisons
