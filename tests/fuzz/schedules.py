"""Random schedules: any that the rules allow must give right results."""

import random
from dataclasses import dataclass

from onnx_strata.passes.base import Pass
from onnx_strata.passes.loop.scheduling.algorithms import schedule_for
from onnx_strata.passes.loop.scheduling.choices import Choices
from onnx_strata.passes.loop.tiling.nests import Program


class RandomChoices(Choices):
    """Takes any option, or asks for a value near one, which the rules may turn down."""

    def __init__(self, rng):
        super().__init__(lenient=True)
        self.rng = rng

    def pick(self, field, ranked, *rules):
        ranked = list(ranked)
        value = self.rng.choice(ranked)
        self.given[field] = self.near(value) if self.rng.random() < 0.4 else value
        return super().pick(field, ranked, *rules)

    def near(self, value):
        if isinstance(value, tuple) and value and isinstance(value[0], str):
            return tuple(self.rng.sample(value, len(value)))
        if isinstance(value, tuple):
            return tuple(map(self.near, value))
        return self.rng.choice([value, value + 1, value * 2, value * 3, 5]) if isinstance(value, int) else value


@dataclass(frozen=True)
class RandomSchedules(Pass):
    name = "random-schedules"
    levels = ("loop",)

    seed: int = 0

    def run(self, module):
        program, rng = Program(module), random.Random(self.seed)
        for kernel in program.kernels:
            made = []
            for nest in program.nests(kernel):
                schedule_for(nest, choices := RandomChoices(rng))
                made.append(choices.made)
            kernel.set_schedules(made)
