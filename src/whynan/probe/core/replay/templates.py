"""How a framework spells the parts of a fix."""

from __future__ import annotations

from dataclasses import dataclass, field

from .guards import Bound


@dataclass(frozen=True)
class CodeTemplates:
    """Templates for `str.format`. In those for an operand, `{x}` stands for it."""

    at_least: str  # {x}, {low}
    at_most: str  # {x}, {high}
    between: str  # {x}, {low}, {high}
    ridge: str  # {x}
    finite_mask: str
    fill_missing: str
    on_cpu: str  # {op}
    # By dtype: how to compute part of a step in it, and how all of it. A dtype that is absent cannot be advised.
    part_in: dict[str, str]
    all_in: dict[str, str]
    # Whether ops that meet a wide result and a narrow one compute wide.
    promotes: bool = False
    # The modules that the names in these templates stand for, and the functions of the stable forms.
    modules: dict[str, str] = field(default_factory=dict)
    stable: dict[str, str] = field(default_factory=dict)
    # The operand with Inf in the place of 0, and by dtype the operand in it. Absent where no replay can try them.
    zero_as_infinity: str | None = None
    cast: dict[str, str] = field(default_factory=dict)

    def can_spell(self, bound: Bound) -> bool:
        return bool(self.zero_as_infinity) if bound.keeps_zero else bound.dtype is None or bound.dtype in self.cast

    def of_bound(self, bound: Bound) -> str:
        """With `{0}` for the operand."""
        if bound.keeps_zero or bound.dtype:
            return str(self.cast.get(bound.dtype or "", self.zero_as_infinity)).format(x="{0}")
        if bound.is_number:
            return f"max({{0}}, {bound.low})"
        if bound.shift:
            return f"({{0}} + {bound.shift})"
        one_sided = self.at_least if bound.low else self.at_most
        template = self.ridge if bound.ridge else self.between if bound.low and bound.high else one_sided
        return template.format(x="{0}", low=bound.low, high=bound.high)
