"""The control for the crops of `tuned`: --model benchmarks.unaveraged.Unaveraged"""

from partco_lightning.methods import Tuned


class Unaveraged(Tuned):
    """With fewer than two crops `Tuned` averages its cached views, which is a second change."""

    def _mean_of(self, views):
        return self.features()
