"""Evaluates expressions. What is constant is computed at once, and the rest becomes IR."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckdsl.errors import CompileError, did_you_mean
from ckdsl.frontend import hints, limits, merging, operators, syntax
from ckdsl.frontend.builtins import BUILTINS, transpose
from ckdsl.frontend.checked import CheckedBuilder
from ckdsl.frontend.objects import Builtin, Closure, Nothing, Object, Scope, Unavailable, View, describe
from ckdsl.frontend.rules import Operand, Rules, static
from ckdsl.frontend.views import Cut, Key, Views
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.ops import Broadcast
from ckdsl.ir.types import BOOL, E2M1, DType

_signature = functools.cache(inspect.signature)


@contextmanager
def changed(owner: object, **values: object) -> Iterator[None]:
    """Gives attributes other values for a while. An error restores them too, as a loop's body may be tried again."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class Evaluator(ABC):
    def __init__(self, function: Function, scope: Scope) -> None:
        self.builder = CheckedBuilder(function)
        self.rules = Rules(self.builder)
        self.views = Views(self.rules)
        self.error = self.builder.error
        self.scope = scope
        self.branch_depth = 0  # how many run-time conditions guard the current line
        self._for_host = False

    @abstractmethod
    def inline(self, callee: Closure, arguments: list[Object], keywords: dict[str, Object]) -> Object:
        """Calls a helper."""

    @contextmanager
    def guarded(self, block: Block) -> Iterator[None]:
        """Fills one side of a run-time condition."""
        self.builder.count_step(self.branch_depth)  # all that is done inside takes longer, the deeper it lies
        with changed(self, branch_depth=self.branch_depth + 1), self.builder.inside(block):
            yield

    # A view is loaded or not, according to what becomes of the expression.

    def evaluate(self, node: syntax.Node) -> Object:
        with self.builder.located(node.span):
            self.builder.count_step()
            return self._evaluate(node)

    def bound(self, node: syntax.Node) -> Object:
        with self.builder.located(node.span):
            return self.views.bound(self.evaluate(node))

    def result(self, node: syntax.Node) -> Object:
        """As `bound`, where the value is only handed on, and so may be missing."""
        with self.builder.located(node.span):
            thing = self.evaluate(node)
            return thing if isinstance(thing, Nothing) else self.views.bound(thing)

    def _tested(self, node: syntax.Node) -> Object:
        """An operand of `is`."""
        thing = self.evaluate(node)
        if not isinstance(thing, Nothing):
            return thing
        with self.builder.located(node.span):
            return None if thing.is_testable else self.views.used(thing)

    def used(self, node: syntax.Node) -> Object:
        with self.builder.located(node.span):
            return self.views.used(self.evaluate(node))

    def for_host(self, node: syntax.Node) -> Object:
        """Evaluates without run-time branches, which a host expression cannot hold."""
        with changed(self, _for_host=True):
            return self.used(node)

    def _evaluate(self, node: syntax.Node) -> Object:
        match node:
            case syntax.Name():
                return self.look_up(node.name)
            case syntax.Literal():
                return node.value
            case syntax.Tuple():
                return self._tuple(tuple(self.bound(item) for item in node.items))
            case syntax.Unary():
                return operators.unary(self.rules, node.operator, self.used(node.operand))
            case syntax.Binary(operator="and" | "or"):
                return self._logical(node)
            case syntax.Binary():
                return self.binary(node.operator, self.used(node.left), self.used(node.right))
            case syntax.Comparison():
                return self._comparison(node)
            case syntax.Conditional():
                return self._conditional(node)
            case syntax.Call():
                return self._call(node)
            case syntax.Subscript():
                return self._subscript(node)
            case syntax.Attribute():
                return self._attribute(self.evaluate(node.base), node.name)
            case syntax.Lambda():
                return Closure(node.definition, self.scope)
        raise self.error("a slice can only index a tensor or a tile")

    def look_up(self, name: str) -> Object:
        for variables in [*(scope.variables for scope in self.scope.chain()), BUILTINS]:
            if name in variables:
                thing = variables[name]
                if not isinstance(thing, Unavailable):
                    return thing
                error = CompileError(thing.reason, thing.span or self.builder.span)
                if thing.span and self.builder.span and thing.span.line != self.builder.span.line:
                    error.notes.append(f"'{name}' is read at {self.builder.span}")
                raise error
        hint = f"; {hints.NAMES[name]}" if name in hints.NAMES else ""
        raise self.error(f"'{name}' is not defined{hint or did_you_mean(name, [*self.scope.visible(), *BUILTINS])}")

    def _tuple(self, items: tuple[Object, ...]) -> Object:
        pending, count = list(items), 0
        while pending:
            item = pending.pop()
            pending += item if isinstance(item, tuple) else ()
            count += 1
            if count > limits.TUPLE_ITEMS:
                raise self.error(f"this tuple holds more than {limits.TUPLE_ITEMS} items")
        return items

    # Operators.

    def binary(self, symbol: str, left: Object, right: Object) -> Object:
        if symbol == "+" and isinstance(left, tuple) and isinstance(right, tuple):
            return self._tuple(left + right)
        return operators.binary(self.rules, symbol, left, right)

    def _comparison(self, node: syntax.Comparison) -> Object:
        evaluate = self._tested if node.operators[0].startswith("is") else self.used
        operands = [evaluate(operand) for operand in node.operands]
        result: Operand = True
        for symbol, left, right in zip(node.operators, operands, operands[1:], strict=False):
            holds = operators.compare(self.rules, symbol, left, right)
            result = holds if result is True else operators.binary(self.rules, "&", result, holds)
        return result

    def _logical(self, node: syntax.Binary) -> Object:
        user, is_and = f"'{node.operator}'", node.operator == "and"
        left = self.used(node.left)
        condition = self.rules.truth(left, user)
        if not isinstance(condition, Value):
            return self.used(node.right) if condition == is_and else left

        def right() -> Value:
            return self.rules.convert(self.rules.truth(self.used(node.right), user), BOOL)

        if condition.shape:
            return self.binary("&" if is_and else "|", condition, right())
        block = Block()
        with self.guarded(block):
            value = right()
        if _may_run_early(block) and not self._for_host:
            self.builder.block.ops += block.ops
            return self.binary("&" if is_and else "|", condition, value)
        sides: list[tuple[Block, Object]] = [(block, value), (Block(), not is_and)]
        return self._select(condition, *(sides if is_and else reversed(sides)))

    def _conditional(self, node: syntax.Conditional) -> Object:
        condition = self.rules.scalar_truth(self.used(node.condition), "'if'")
        if not isinstance(condition, Value):
            return self.evaluate(node.then if condition else node.otherwise)
        sides = []
        for side in (node.then, node.otherwise):
            block = Block()
            with self.guarded(block):
                sides.append((block, self.result(side)))
        return self._select(condition, *sides)

    def _select(self, condition: Value, then: tuple[Block, Object], otherwise: tuple[Block, Object]) -> Object:
        """One of two objects, each computed by its block."""
        things = then[1], otherwise[1]
        if missing := [thing for thing in things if isinstance(thing, Nothing)]:
            self.builder.branch(condition, then[0], otherwise[0])
            is_testable = all(x is None or (isinstance(x, Nothing) and x.is_testable) for x in things)
            return Nothing(missing[0].function, is_testable)
        form = merging.join(then[1], otherwise[1])
        if form is None:
            raise self.error(
                f"a run-time condition cannot choose between {describe(then[1])} and {describe(otherwise[1])}"
            )
        for block, thing in (then, otherwise):
            with self.builder.inside(block):
                block.yields = merging.flatten(self.views, form, thing)
        blocks = then[0], otherwise[0]
        if not self._for_host and not all(map(_may_run_early, blocks)):
            return merging.rebuild(form, iter(self.builder.branch(condition, *blocks).results))
        self.builder.block.ops += [*blocks[0].ops, *blocks[1].ops]
        pairs = zip(blocks[0].yields, blocks[1].yields, strict=True)
        return merging.rebuild(form, (self.builder.apply("where", condition, a, b) for a, b in pairs))

    # Postfix forms.

    def _call(self, node: syntax.Call) -> Object:
        callee = self.evaluate(node.callee)
        if isinstance(callee, DType):
            if len(node.arguments) != 1 or node.keywords:
                raise self.error(f"a cast takes one argument, as in {callee}(x)")
            return self.rules.cast(self.used(node.arguments[0]), callee)
        if isinstance(callee, Builtin):
            return self._call_builtin(callee, node)
        if not isinstance(callee, Closure) or isinstance(callee.definition, syntax.Kernel):
            hides = isinstance(node.callee, syntax.Name) and node.callee.name in BUILTINS
            hint = "; a variable hides the built-in of that name" if hides else ""
            raise self.error(f"'{node.callee.text}' is {describe(callee)}, which cannot be called{hint}")
        arguments = [self.bound(argument) for argument in node.arguments]
        return self.inline(callee, arguments, {keyword.name: self.bound(keyword.value) for keyword in node.keywords})

    def _call_builtin(self, callee: Builtin, node: syntax.Call) -> Object:
        signature = _signature(callee.function)
        names = list(signature.parameters)[1:]
        try:
            nodes = signature.bind(None, *node.arguments, **{k.name: k.value for k in node.keywords}).arguments
        except TypeError as error:
            advice = [f"; {hints.KEYWORDS[k.name]}" for k in node.keywords if k.name in hints.KEYWORDS]
            raise self.error(f"{callee.name}({', '.join(names)}): {error}{''.join(advice[:1])}") from None
        if inspect.Parameter.VAR_POSITIONAL in (parameter.kind for parameter in signature.parameters.values()):
            return callee.function(self.views, *map(self.used, node.arguments))
        arguments: dict[str, object] = {}
        for name in filter(nodes.__contains__, names):
            evaluate: Callable[[syntax.Node], object] = self.used
            if callee.takes_view and name == names[0]:
                evaluate = self.evaluate
            if callee.takes_function and name == names[0]:
                evaluate = functools.partial(self._as_function, callee.takes_function)
            arguments[name] = evaluate(nodes[name])
        return callee.function(self.views, **arguments)

    def _as_function(self, arity: int, node: syntax.Node) -> Callable[..., Object]:
        callee = self.evaluate(node)
        if isinstance(callee, Closure) and not isinstance(callee.definition, syntax.Kernel):
            return lambda *arguments: self.inline(callee, list(arguments), {})
        names, count = (["x"], "one argument") if arity == 1 else (["a", "b"], "two arguments")
        if isinstance(callee, Builtin) and list(_signature(callee.function).parameters)[1:] == names:
            return functools.partial(callee.function, self.views)
        raise CompileError(f"expected a function of {count}, not {describe(callee)}", node.span)

    def _subscript(self, node: syntax.Subscript) -> Object:
        base = self.evaluate(node.base)
        keys = [self._key(index) for index in node.indices]
        if isinstance(base, View | Value):
            return self.views.subscript(base, keys[0] if len(keys) == 1 and isinstance(keys[0], tuple) else keys)
        if not isinstance(base, tuple):
            hint = "; test it first with 'is not None'" if base is None else ""
            raise self.error(f"'{node.base.text}' is {describe(base)}, which cannot be indexed{hint}")
        if len(keys) != 1:
            raise self.error("a tuple takes one index")
        if isinstance(key := keys[0], Cut):
            parts = [x if x is None else self.rules.integer(x, "a tuple's index") for x in vars(key).values()]
            if parts[2] == 0:
                raise self.error("a slice's step cannot be 0")
            return base[slice(*parts)]
        index = self.rules.integer(key, "a tuple's index")
        if not -len(base) <= index < len(base):
            raise self.error(f"there is no item {index} in {describe(base)}")
        return base[index]

    def _key(self, node: syntax.Node) -> Key:
        if isinstance(node, syntax.Slice):
            return Cut(*(None if part is None else self.used(part) for part in (node.start, node.stop, node.step)))
        return self.used(node)

    def _attribute(self, base: Object, name: str) -> Object:
        if isinstance(base, View | Value):
            match name:
                case "dtype":
                    return base.dtype
                case "shape":
                    return self.views.shape(base) if isinstance(base, View) else base.shape
                case "ndim":
                    return len(base.dims if isinstance(base, View) else base.shape)
                case "T":
                    return transpose(self.views, base)
        if isinstance(base, DType) and name == "itemsize":
            return 0.5 if base is E2M1 else base.size
        hint = did_you_mean(name, ["dtype", "shape", "ndim", "T"]) if isinstance(base, View | Value) else ""
        if isinstance(BUILTINS.get(name), Builtin):
            hint = f"; write {name}(x, ...)"
        elif name in hints.ATTRIBUTES:
            hint = f"; {hints.ATTRIBUTES[name]}"
        raise self.error(f"{describe(static(base))} has no attribute '{name}'{hint}")


def _may_run_early(block: Block) -> bool:
    """Whether a block is so cheap and harmless that it can run whatever its condition says."""

    def harmless(op: Op) -> bool:
        if op.blocks or any(result.shape for result in op.results):
            return isinstance(op, Broadcast)
        if op.code in ("floordiv", "mod"):
            return bool(op.operands[1].constant)
        return op.effect == "none"

    return all(map(harmless, block.ops))
