"""Carrying a comparison out: case after case, launch after launch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from harness.deploy.placement import choose_device
from harness.errors import CannotRunHere, MachineError, UsageError
from harness.report.terminal import headline, status_word
from harness.run.interrupts import DEADLINE, Interrupted, signals_interrupt
from harness.run.parts import parts_of
from harness.run.preparer import placer_for
from harness.run.runner import Runner
from harness.scenario.cases import Case
from harness.targets.target import Target
from harness.text import progress
from harness.upgrade.held import HeldPlacer
from harness.upgrade.launch import read_launch, translations
from harness.upgrade.measured import Measured, measured
from harness.upgrade.pair import Pair, Side
from harness.upgrade.results import BothResults
from harness.upgrade.sides import Sides
from harness.upgrade.terms import Terms


@dataclass
class Compared:
    case: Case
    pair: Pair
    is_done: bool = False
    targets: dict[Side, Target] = field(default_factory=dict)


class Comparison:
    def __init__(self, cases: Sequence[Case], sides: Sides, terms: Terms) -> None:
        """Raises UsageError for settings that cannot work. Touches nothing yet."""
        self.sides, self.terms, self.device = sides, terms, choose_device(sides.new)
        self.results = BothResults(sides.new.results)
        self.cases = [Compared(case, Pair(terms)) for case in cases]
        self._placer = HeldPlacer(placer_for(sides.new, self.device), 2 * terms.most)
        self._runners = {
            side: Runner(settings, self.device, self.results, self._placer)
            for side, settings in ((Side.OLD, sides.old), (Side.NEW, sides.new))
        }

    def begin(self) -> None:
        self.results.begin([one.case.id for one in self.cases], self.sides.new.shard, None)

    def run(self, one: Compared) -> None:
        plan = measured(one.case, self.device, self.sides.new.tiny)
        one.pair.without_outputs = plan.without_outputs
        broken = [side for side in Side if not self._fetch(one, plan, side)]
        versions = {target.version_before_patches for target in one.targets.values()}
        if self.sides.is_patch and len(versions) > 1:  # `nightly` can move between two fetches
            listed = " and ".join(sorted(versions))
            raise MachineError(f"base and patch got different builds, {listed}; run it again")
        with self._placer.holding():
            for side in broken:  # the runner records why, and takes no device
                self._launch(one, plan, side)
            while turn := one.pair.next_side():
                self._launch(one, plan, turn)
        one.is_done = True

    def _fetch(self, one: Compared, plan: Measured, side: Side) -> bool:
        """All of it before any device is taken. False if the machine stands in the way."""
        runner = self._runners[side]
        try:
            with suppress(CannotRunHere), signals_interrupt(runner.deadline):
                own = runner.preparer.prepare(plan.case)
                one.targets[side], one.pair.translated[side] = own.target, translations(own)
                for part in parts_of(plan.case).values():
                    runner.preparer.prepare_part(part, own)
        except (MachineError, OSError):
            return False
        except UsageError:
            if not self.results.attempts:  # later, it is one case's error and costs no other
                raise
            return False
        except Interrupted as interrupt:
            if interrupt.number != DEADLINE:
                raise
        return True

    def _launch(self, one: Compared, plan: Measured, side: Side) -> None:
        self.results.side, launches = side, one.pair.of(side)
        attempt = self._runners[side].run(plan.case)
        reference = next((launch.folder for launch in one.pair.old if launch.has_outputs), None)
        launches.append(read_launch(attempt, plan, reference))
        title = f"{status_word(attempt.verdict)} {attempt.case}, {side.upper()} #{len(launches)}"
        progress(": ".join(filter(None, (title, headline(attempt)))))
