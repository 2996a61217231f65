"""Tells, at the speed of bytes, whether a block of a long log holds any kind of line not seen before.

A line's shape is the line with every digit made 0. A NaN, a lost field, a new message or a number with more
digits changes the shape. The values that matter and would not are marked first.
"""

import re

_ZEROED = bytes.maketrans(b"123456789", b"000000000")
_LARGE_EXPONENT = re.compile(rb"\+(?<=[eE]\+)(0[3-9]|[1-9]\d)")
_AS_LETTERS = bytes.maketrans(b"0123456789", b"ABCDEFGHIJ")
_MARKS = ((b"count: 0", b"count: Z"), (b" 0.0,", b" Z,"), (b"87.3365", b"CLAMP"), (b"nan iterations:   0", b"Z"))
_FRACTION = re.compile(rb"\.0+")
_BAR_DRAWING = b" =>#\b" + bytes(range(128, 256))
_CAN_MATTER = re.compile(
    rb"loss|nan|inf(?!o)|finite|skip|cost|nll|mse|norm|avg|overflow|xid|ecc|error|consumed|^[\W0]*$|0[,;\t]0"
)
_MOST_SHAPES = 200_000


class Shapes:
    def __init__(self) -> None:
        self._known: set[int] = set()

    def forget(self) -> None:
        self._known.clear()

    def learn(self, block: str) -> bool:
        """Whether there was anything new to learn."""
        content = block.encode(errors="replace")
        for value, mark in _MARKS:
            content = content.replace(value, mark)
        if b"+" in content:
            content = _LARGE_EXPONENT.sub(lambda found: found[1].translate(_AS_LETTERS), content)
        if len(self._known) > _MOST_SHAPES:
            self.forget()
        known, is_new = self._known, False
        for shape in set(content.translate(_ZEROED).split(b"\n")):
            if hash(shape) in known:
                continue
            outline = _FRACTION.sub(b"", shape).translate(None, _BAR_DRAWING + b".").lower()
            if hash(outline) not in known and _CAN_MATTER.search(outline):
                known.add(hash(outline))
                is_new = True
            known.add(hash(shape))
        return is_new
