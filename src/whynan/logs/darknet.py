"""Darknet's iteration lines, and the lines that each detection head prints for each subdivision of a batch."""

import math
import re
from dataclasses import dataclass, field

from whynan.logs.fields import Line, Reading
from whynan.logs.numerals import NUMBER, number

_ITERATION = re.compile(
    rf"(?<![\d.])(\d{{1,12}})(?:, [\d.]{{1,12}})?: +(?:({NUMBER}), +({NUMBER}) avg(?: loss)?(?:, +({NUMBER}) rate)?"
    rf"|loss=({NUMBER}), avg loss=({NUMBER})(?:.{{0,80}}?rate=({NUMBER}))?)"
)
_HEAD = re.compile(r"(?:region|detection) (\d{1,4} )?avg \(?iou")
_COUNT = re.compile(r"count: (\d{1,9})")
_BROKEN = re.compile(r"(?:nan|inf|#ind)")
# These are not divided by the count of objects, so an empty head does not excuse them.
_BROKEN_OUTPUT = re.compile(r"(?:no obj|any obj|class_loss|total_loss|, loss) ?[:=] -?(?:nan|inf|1\.#)")
_HEAD_LOSS = re.compile(rf"total_loss ?[:=] ({NUMBER})")
_MOST_HEADS = 64


@dataclass
class MidBatch:
    """A head that went from sound to broken with no update of the weights in between."""

    sound: Line
    broken: Line
    broken_lines: int = 1


@dataclass
class Darknet:
    last_iteration: int | None = None
    iterations: int = 0
    head_lines: int = 0
    empty_head: Line | None = None
    saw_objects: bool = False
    broken_head: Line | None = None  # since the last iteration line
    broken_run: int = 0
    mid_batch: MidBatch | None = None
    stale_average: Line | None = None
    head_loss: Reading | None = None
    _sound: dict[str, Line] = field(default_factory=dict)
    _was_broken: bool = False

    def read_head(self, line: Line, lowered: str) -> bool:
        head = _HEAD.search(lowered)
        if not head:
            return False
        count, layer = _COUNT.search(lowered), head[1] or ""
        has_objects = bool(count and int(count[1]))
        self.head_lines += bool(count)
        self.saw_objects |= has_objects
        has_nan = _BROKEN.search(lowered, head.end())
        output_broken = bool(has_nan and _BROKEN_OUTPUT.search(lowered))
        if output_broken or (has_nan and has_objects):
            self._note_broken(line, layer, output_broken)
            return True
        if has_nan:
            self.empty_head = self.empty_head or line
        self.broken_run = 0
        if not self._was_broken and self.mid_batch and layer in self._sound:
            self.mid_batch = None  # it came back on the next images, as after one bad sample
        if not self.broken_head and len(self._sound) < _MOST_HEADS:
            self._sound[layer] = line
        if not self.iterations and (loss := _HEAD_LOSS.search(lowered)):
            self.head_loss = Reading(line, losses={"total_loss": number(loss[1])})
        return True

    def _note_broken(self, line: Line, layer: str, output_broken: bool) -> None:
        self.broken_run += 1
        if not self._was_broken:
            if self.mid_batch:
                self.mid_batch.broken_lines += 1
            elif output_broken and not self.broken_head and layer in self._sound:
                self.mid_batch = MidBatch(self._sound[layer], line)
        self.broken_head = self.broken_head or line

    def read_iteration(self, line: Line, lowered: str) -> Reading | None:
        found = _ITERATION.search(lowered)
        if not found:
            return None
        loss, average, rate = found.group(2, 3, 4) if found[2] else found.group(5, 6, 7)
        reading = Reading(line, int(found[1]), losses={"loss": number(loss)}, fault=self.broken_head)
        reading.rate = number(rate) if rate else None
        self._was_broken |= bool(self.broken_head or reading.broken_losses())
        if not self._was_broken and not math.isfinite(number(average)):
            self.stale_average = self.stale_average or line
        self.last_iteration, self.broken_head = reading.step, None
        self.iterations += 1
        self._sound.clear()
        return reading

    def unfinished(self) -> Reading | None:
        """What the heads showed of an iteration whose own line is not in the log."""
        if self.broken_head:
            step = None if self.last_iteration is None else self.last_iteration + 1
            return Reading(self.broken_head, step, fault=self.broken_head)
        return None if self.iterations else self.head_loss
