"""Runs statements at compile time, leaving behind the IR that does their work at run time."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ckdsl.errors import CompileError
from ckdsl.frontend import merging, syntax
from ckdsl.frontend.expressions import Evaluator, changed
from ckdsl.frontend.merging import Form
from ckdsl.frontend.objects import Closure, Nothing, Object, Range, Scope, Unavailable, View, describe
from ckdsl.frontend.syntax import RUNNING
from ckdsl.ir.nodes import Block, Const, Function, Value
from ckdsl.ir.ops import FOREVER, Assert, For, Param, Return
from ckdsl.ir.signature import Requirement, Tensor
from ckdsl.ir.types import BOOL


@dataclass(frozen=True)
class Returned:
    thing: Object


class _EndOfIteration(syntax.Node):
    """Marks where `break` and `continue` go, among the statements that are still to run."""


class _WholeIteration(syntax.If):
    """One copy of an unrolled body, under the condition that it runs. Its `break` and `continue` stay inside it."""


@dataclass
class _Side:
    """One branch of a run-time `if`, once it has been elaborated."""

    block: Block
    variables: dict[str, Object]
    returned: Returned | None


class Executor(Evaluator):
    def __init__(self, function: Function, scope: Scope) -> None:
        super().__init__(function, scope)
        self.bindings: list[tuple[tuple[str, str], Value]] = []
        self._loops: list[Scope] = []  # for each enclosing run-time loop, the call that it belongs to

    @property
    def _in_kernel(self) -> bool:
        return isinstance(self.scope.owner, syntax.Kernel)

    def run(self, statements: Sequence[syntax.Node]) -> Returned | None:
        """Elaborates statements up to their end, or up to a `return` that every path reaches."""
        pending = deque(statements)
        while pending:
            statement = pending.popleft()
            with self.builder.located(statement.span):
                self.builder.count_step()
                if (returned := self._execute(statement, pending)) is not None:
                    return returned
        return None

    def _execute(self, node: syntax.Node, pending: deque[syntax.Node]) -> Returned | None:
        match node:
            case syntax.Assign():
                thing = self.bound(node.value)
                for target in node.targets:
                    self._assign(target, thing)
            case syntax.Bind():
                self._assign(node.target, node.thing)
            case syntax.Update():
                self._update(node)
            case syntax.Evaluate():
                thing = self.evaluate(node.value)
                if not isinstance(thing, Nothing | None) and not _ends_in_a_call(node.value):
                    raise self.error("this expression does nothing; assign it to a name")
            case syntax.Definition():
                self.bind(node.name, Closure(node, self.scope))
            case syntax.Check(keyword="require"):
                self._require(node)
            case syntax.Check(keyword="assert"):
                condition = self.rules.truth(self.used(node.condition), "assert")
                if condition is not True:
                    self.builder.emit(Assert([self.rules.convert(condition, BOOL)], message=node.message))
            case syntax.Grid():
                self._grid(node)
            case syntax.Return():
                return self._return(node)
            case syntax.If():
                return self._if(node, pending)
            case syntax.For():
                self._for(node, pending)
            case syntax.While():
                self._while(node)
            case syntax.Exit():
                if not _rest_of_iteration(pending):
                    raise self.error(f"this '{node.keyword}' is in no loop")
                if node.keyword == "break":
                    self.bind(RUNNING, False)
        return None

    # Assignment.

    def bind(self, name: str, thing: Object) -> None:
        self.scope.variables[name] = thing
        if isinstance(thing, Value) and not isinstance(thing.op, Const | Param):
            thing.name = thing.name or name
            if thing.shape and thing.type.elements:
                self.bindings += [((scope.owner.name, name), thing) for scope in self.scope.chain() if scope.owner]

    def _assign(self, target: syntax.Node, thing: Object) -> None:
        if isinstance(target, syntax.Name):
            name = target.name
            match self.scope.variables.get(name):
                case View(source=Tensor(role="out"), whole=True) if self._in_kernel and not isinstance(thing, View):
                    raise self.error(f"this would replace the output '{name}'; write to it as {name}[...] =")
            self.bind(name, thing)
        elif isinstance(target, syntax.Tuple):
            if not isinstance(thing, tuple) or len(thing) != len(target.items):
                raise self.error(f"cannot unpack {describe(thing)} into {len(target.items)} targets")
            for item, part in zip(target.items, thing, strict=True):
                self._assign(item, part)
        elif isinstance(target, syntax.Subscript):
            self.views.store(self.evaluate(target), self.views.used(thing))
        else:
            raise CompileError("only a name, a tuple or a view of a tensor can be assigned to", target.span)

    def _update(self, node: syntax.Update) -> None:
        current = self.evaluate(node.target)
        if isinstance(current, View) and isinstance(current.source, Tensor):
            raise self.error(
                f"'{node.operator}=' is refused on a tensor, as another program may write the same place; "
                "use atomic_add(view, x), or read it and then assign"
            )
        if isinstance(node.target, syntax.Name) and node.target.name not in self.scope.variables:
            raise self.error(f"a helper cannot change '{node.target.name}', which is not its own; return the new value")
        self._assign(node.target, self.binary(node.operator, self.views.used(current), self.used(node.value)))

    # What the host computes.

    def _require(self, node: syntax.Check) -> None:
        condition = self.rules.scalar_truth(self.for_host(node.condition), "'require'")
        if self.branch_depth and isinstance(condition, Value):
            raise self.error("'require' is checked before the launch, so no run-time 'if' may guard it; use 'assert'")
        if condition is False:
            visible = self.scope.visible()
            names = {item.name: None for item in syntax.walk([node.condition]) if isinstance(item, syntax.Name)}
            known = [f"{name} = {visible[name]}" for name in names if isinstance(visible.get(name), int | float)]
            raise self.error(f"requirement not met: {node.message}" + (f" ({', '.join(known)})" if known else ""))
        if isinstance(condition, Value):
            requirement = Requirement(self.builder.on_host(condition, "a 'require'"), node.message, node.span)
            if requirement not in self.builder.function.signature.requirements:
                self.builder.function.signature.requirements.append(requirement)

    def _grid(self, node: syntax.Grid) -> None:
        if not self._in_kernel or self.branch_depth or self._loops:
            raise self.error("'grid' belongs at the top level of a kernel, outside loops and run-time conditions")
        if self.builder.function.signature.grid:
            raise self.error("a kernel has one 'grid'; list all of its axes there, with commas between them")
        for axis, (variable, over) in enumerate(zip(node.variables, node.ranges, strict=True)):
            with self.builder.located(over.span):
                programs = self.for_host(over)
                if not isinstance(programs, Range):
                    raise self.error(f"a grid axis runs over range(...), not over {describe(programs)}")
                self.builder.function.signature.grid.append(self.builder.on_host(programs.count, "the grid"))
                self.bind(variable.name, self._position(programs, self.builder.program(axis, programs.count)))

    def _position(self, over: Range, iteration: Value) -> Value:
        return self.builder.apply("add", over.start, self.builder.apply("mul", iteration, over.step))

    # Control.

    def _return(self, node: syntax.Return) -> Returned:
        if self._in_kernel:
            if node.value is not None:
                raise self.error("a kernel returns no value; write its results to its outputs")
            self.builder.emit(Return([]))
        elif self.scope in self._loops:
            raise self.error("a helper cannot return from inside a loop; keep the result in a variable")
        return Returned(self.nothing() if node.value is None else self.result(node.value))

    def nothing(self) -> Nothing:
        """What the current helper gives if it ends without a value."""
        owner = self.scope.owner
        assert owner is not None
        nodes = syntax.walk(owner.body, into_definitions=False)
        return Nothing(owner.name, any(isinstance(node, syntax.Return) and node.value is not None for node in nodes))

    def _if(self, node: syntax.If, pending: deque[syntax.Node]) -> Returned | None:
        with self.builder.located(node.condition.span):
            condition = self.rules.scalar_truth(self.used(node.condition), "'if'")
        if not isinstance(condition, Value):
            pending.extendleft(reversed(node.then if condition else node.otherwise))
            return None
        returns = any(isinstance(inner, syntax.Return) for inner in syntax.walk([node], into_definitions=False))
        if returns and not self._in_kernel:
            # A helper is inlined, so it cannot jump: whatever follows the `if` goes into the branches that get there.
            sides = [self._side([*branch, *pending]) for branch in (node.then, node.otherwise)]
            results = [(side.block, side.returned.thing if side.returned else self.nothing()) for side in sides]
            return Returned(self._select(condition, *results))
        if syntax.exits([node]):  # likewise, the rest of the iteration
            rest = _rest_of_iteration(pending)
            node = syntax.If(node.span, node.condition, node.then + rest, node.otherwise + rest)
        then, otherwise = self._side(node.then), self._side(node.otherwise)
        if then.returned and otherwise.returned:
            self.builder.branch(condition, then.block, otherwise.block)
            return then.returned
        if then.returned or otherwise.returned:
            # The side that goes on needs no guard, which keeps its variables in scope.
            survivor = otherwise if then.returned else then
            self.builder.branch(condition, *(Block() if side is survivor else side.block for side in (then, otherwise)))
            self.builder.block.ops += survivor.block.ops
            self.scope.variables = survivor.variables
        else:
            self._merge(node, condition, then, otherwise)
        return None

    def _side(self, statements: Sequence[syntax.Node]) -> _Side:
        block = Block()
        with changed(self.scope, variables=dict(self.scope.variables)), self.guarded(block):
            returned = self.run(statements)
            return _Side(block, self.scope.variables, returned)

    def _merge(self, node: syntax.If, condition: Value, then: _Side, otherwise: _Side) -> None:
        outer = self.scope.visible()
        forms: dict[str, Form] = {}
        for name, span in syntax.assigned([node]).items():
            if name not in then.variables and name not in otherwise.variables:
                continue  # assigned only under a constant condition that is false
            missing = Unavailable(f"'{name}' is assigned in only one branch of the 'if' on line {node.span.line}")
            things = [side.variables.get(name, outer.get(name, missing)) for side in (then, otherwise)]
            if (form := merging.join(*things)) is None:
                reason = f"'{name}' is {describe(things[0])} if the condition on line {node.span.line} holds"
                self.scope.variables[name] = merging.conflict(
                    things, f"{reason}, but {describe(things[1])} if not", span
                )
                continue
            forms[name] = form
            for side, thing in zip((then, otherwise), things, strict=True):
                with self.builder.inside(side.block):
                    side.block.yields += merging.flatten(self.views, form, thing)
        results = iter(self.builder.branch(condition, then.block, otherwise.block).results)
        self.scope.variables.update({name: merging.rebuild(form, results, name) for name, form in forms.items()})

    def _for(self, node: syntax.For, pending: deque[syntax.Node]) -> None:
        over = self.used(node.over)
        if isinstance(over, tuple):
            pending.extendleft(reversed(_unrolled(node, over)))
            return
        if not isinstance(over, Range):
            raise self.error(f"a loop runs over range(...) or over a tuple, not over {describe(over)}")
        if not isinstance(node.target, syntax.Name):
            raise self.error("a loop over range(...) has one variable")
        self._loop(node, node.target.name, over, True)

    def _while(self, node: syntax.While) -> None:
        """A rotated loop: the condition is tested before it, and at the end of each iteration."""
        const = self.builder.const
        if (starts := self._holds(node.condition)) is False:
            return
        if not self._loop(node, "while", Range(const(0), const(1), const(FOREVER)), starts).may_end_early:
            raise self.error("this loop never ends: its condition is always true, and it has no 'break'")

    def _holds(self, condition: syntax.Node) -> bool | Value:
        with self.builder.located(condition.span):
            return self.rules.scalar_truth(self.used(condition), "'while'")

    def _iteration(self, node: syntax.For | syntax.While) -> Returned | None:
        returned = self.run([*node.body, _EndOfIteration(node.span)])
        if isinstance(node, syntax.While) and not returned:
            running = syntax.Name(node.span, RUNNING)
            self.bind(RUNNING, self._holds(syntax.Binary(node.condition.span, running, "and", node.condition)))
        return returned

    def _loop(self, node: syntax.For | syntax.While, variable: str, over: Range, starts: bool | Value) -> For:
        """Elaborates the body again and again, until each variable leaves it in the form in which it entered."""
        scope, builder = self.scope, self.builder
        before, recorded = scope.variables | {RUNNING: True}, len(self.bindings)
        carried = merging.Carried(self.views, node, scope.visible() | {RUNNING: starts})
        while True:
            op = builder.loop(For([over.count, *carried.flatten(carried.initial)], variable))
            (body,) = op.blocks
            entering = carried.rebuild(body.args[1:])
            op.breaks = isinstance(entering.get(RUNNING), Value)
            scope.variables = before | carried.conflicts | entering | {RUNNING: True}
            try:
                with builder.inside(body), changed(self, _loops=[*self._loops, scope]):
                    if isinstance(node, syntax.For):
                        self.bind(variable, self._position(over, body.args[0]))
                    leaving = entering if self._iteration(node) else scope.variables
            except CompileError:
                # The body may be wrong only for a literal's first value, as `1 / count` is for 0.
                if not carried.give_up_literals(entering):
                    raise
            else:
                if not carried.revise(entering, leaving):
                    break
            builder.block.ops.remove(op)
            del self.bindings[recorded:]
        with builder.inside(body):
            body.yields = carried.flatten(leaving)
        scope.variables = before | carried.out_of_scope() | carried.conflicts | carried.rebuild(op.results)
        scope.variables[RUNNING] = True
        return op


def _ends_in_a_call(node: syntax.Node) -> bool:
    sides = (node.then, node.otherwise) if isinstance(node, syntax.Conditional) else ()
    return isinstance(node, syntax.Call) or any(map(_ends_in_a_call, sides))


def _rest_of_iteration(pending: deque[syntax.Node]) -> list[syntax.Node]:
    """Takes them off the list. Outside a loop there are none."""
    count = next((n for n, node in enumerate(pending, 1) if isinstance(node, _EndOfIteration)), 0)
    return [pending.popleft() for _ in range(count)]


def _unrolled(node: syntax.For, items: tuple[Object, ...]) -> list[syntax.Node]:
    """If the body may `break`, each copy runs only if none before it has."""
    span, running = node.span, syntax.Name(node.span, RUNNING)
    copies = [[syntax.Bind(span, node.target, item), *node.body, _EndOfIteration(span)] for item in items]
    if "break" not in syntax.exits(node.body):
        return [statement for copy in copies for statement in copy]
    resume = syntax.Bind(span, running, True)
    return [resume, *(_WholeIteration(span, running, copy, []) for copy in copies), resume]
