"""The masks that follow each token of a draft."""

from dataclasses import dataclass, field

from tailrace_engine.structured.masks import Constraint, allows


@dataclass(slots=True, eq=False)
class LookAhead:
    """It works on a copy of a constraint, so that it may be late, fail or be dropped unharmed."""

    constraint: Constraint
    draft: list[int]  # the constraint allows its first token
    masks: list[bytes] = field(default_factory=list)
    is_ready: bool = False  # no more masks are to come; setting it stops `run`

    def run(self) -> None:
        for token in self.draft:
            if self.is_ready or (self.masks and not allows(self.masks[-1], token)):
                return
            self.constraint.append(token, may_be_slow=False)
            self.masks.append(self.constraint.mask())
