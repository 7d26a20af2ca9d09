"""Random choices, from Hypothesis or from a seed. A roll of 0 always gives the simplest."""

import random


class Dice:
    def __init__(self, below):
        self.below = below

    @staticmethod
    def seeded(seed):
        return Dice(random.Random(seed).randrange)

    def between(self, lowest, highest):
        return lowest + self.below(highest - lowest + 1)

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def pick(self, options):
        return options[self.below(len(options))]

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.below(len(left))) for _ in range(len(left))]
