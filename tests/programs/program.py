"""One seed's kernel, schedule and arguments."""

import ckdsl
from programs import schedules
from programs.attentions import write_attention
from programs.draft import KINDS, Draft
from programs.gemms import write_gemm
from programs.operations import write_operations
from programs.rules import write_rules
from programs.tiles import write_tiles

# It marks a value for `reference`, and compiles to nothing.
INEXACT = "fn inexact(x):\n    return x\n\n"


class Program:
    """Its tiles and its schedule suit the target."""

    def __init__(self, seed, arch):
        self.arch, self.draft = arch, (draft := Draft(seed, arch))
        if draft.chance(0.1):
            draft.emit(f'assert kind < {draft.scalar("kinds", KINDS)}, "the grid is too large"')
        if draft.chance(0.05):
            with draft.block("if copy < 0"):
                draft.emit("print(kind)")
        usual = draft.pick(*[write_attention] * 5, *[write_gemm] * 3, *[write_tiles] * 2)
        (write_operations if seed % 7 == 6 else usual)(draft)
        if draft.chance(0.25):
            write_rules(draft)
        head = ["kernel random(", *(f"    {parameter}," for parameter in draft.parameters), "):"]
        self.body = "\n".join([*head, f"    grid kind in range({KINDS}), copy in range(COPIES)", *draft.lines, ""])
        lines = [*draft.placements, *schedules.settings(draft)] if draft.chance(0.75) else []
        self.schedule = "\n    ".join(["\nschedule default for random:", *lines]) + "\n" if lines else ""
        # Hopper gets more programs than multiprocessors, so that a persistent workgroup runs several.
        self.copies = 150 if draft.is_hopper else draft.pick(1, 1, 1, 1, 3)

    @property
    def source(self):
        return INEXACT + self.body + self.schedule

    def _arguments(self, copies):
        return {**self.draft.arguments, **self.draft.fresh_outputs(copies), "arch": self.arch}

    def specialize(self):
        return ckdsl.loads(self.source)["random"].specialize(**self._arguments(self.copies))

    def accepted(self, use):
        """`use(self)`. If the target refuses the schedule, the program goes on without one."""
        try:
            return use(self)
        except ckdsl.CompileError:
            if not self.schedule:
                raise
        self.schedule = ""
        return use(self)

    def run(self):
        arguments = self._arguments(self.copies)
        ckdsl.loads(self.source)["random"](**arguments)
        return {name: arguments[name] for name in self.draft.outputs}
