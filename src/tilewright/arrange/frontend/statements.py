"""Reads an application's statements into an `ir.Body`, with its helpers inlined. Start at `read_application`."""

from __future__ import annotations

import ast
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import triton.language as tl

from ...backends.source import rebuild
from ...errors import CompileError
from .algebra import Symbol, Variable, is_natural, of
from .emitter import Emitter, name_node
from .expressions import CallArgument, ExpressionReader
from .ir import Body, Statement, Use, placeholders_in
from .parameters import Naming, Parameter
from .syntax import Helper, Origin, assigned_in, has_return, outputs_of
from .values import Code, Gathered, View, is_static

_MAX_DEPTH = 32  # helpers within helpers
_RESULT = "the result"  # a local that no user can name


@dataclass
class _Context:
    """What all frames of one application share."""

    out: Emitter
    naming: Naming
    unread: dict[tuple[int, str], Origin] = field(default_factory=dict)


class _Frame(ExpressionReader):
    """One call of the application or of a helper."""

    def __init__(self, context: _Context, helper: Helper, depth: int) -> None:
        self.out, self._context, self._helper, self._depth = context.out, context, helper, depth
        self.values: dict[str, Any] = {}
        self.outputs: dict[str, Callable[[object], None]] = {}
        self._stores: set[str] = set()  # the outputs that are not a caller's variable
        self._variables: dict[str, str] = {}
        self._outer_blocks = len(self.out.inside)
        self._assignments = assigned_in(helper.body, helper.outer) + Counter(
            [*helper.signature.parameters, _RESULT, _RESULT]
        )

    # ---- Names

    def find(self, name: str) -> Any:
        if name in self.values:
            self._context.unread.pop((id(self), name), None)
            return self.values[name]
        if name in self._assignments:
            raise NameError(f"{name} is read before it is assigned")
        value = self._helper.outer(name)
        value = value.value if isinstance(value, tl.constexpr) else value
        return self._context.naming.named(value)

    def _variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = self.out.body.names.fresh("result" if name == _RESULT else name)
        return self._variables[name]

    def _bind(self, name: str, value: object, varies: bool = False) -> None:
        """Assigns a name. `varies` says that the assignment may not run, or may run again."""
        if name in self.outputs:
            return self.outputs[name](value)
        if not name.startswith("_"):
            self._context.unread[id(self), name] = self.out.origin
        once = self._assignments[name] == 1
        varies = not once and (varies or len(self.out.inside) > self._outer_blocks)
        if isinstance(value, tuple | list | View | Gathered):
            value = self.out.settle(value, name)
        if not varies and (not isinstance(value, Code) or value.settled):
            self.values[name] = value
            return
        if isinstance(value, tuple) and name == _RESULT:
            for position, item in enumerate(value):
                self._bind(f"_{name} {position}", item, varies=True)
            self.values[name] = tuple(self.values[f"_{name} {position}"] for position in range(len(value)))
            return
        value = self.out.code(value)
        if once:  # an unrolled loop runs the assignment again, and the earlier value may still be in use
            self._variables.pop(name, None)
        self.out.assign(self._variable(name), value)
        self.values[name] = Code(name_node(self._variable(name)), value.masks, settled=once)

    def _assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            return self._bind(target.id, value)
        if isinstance(target, ast.Tuple | ast.List):
            if isinstance(value, Code):
                names = [self.out.body.names.fresh(getattr(item, "id", "item")) for item in target.elts]
                self.out.emit(ast.Assign([ast.Tuple(list(map(name_node, names)), ast.Load())], value.node))
                value = [Code(name_node(name), settled=True) for name in names]
            if len(items := self.sequence(value)) != len(target.elts):
                raise ValueError(f"{len(items)} values cannot be unpacked into {len(target.elts)}")
            parts = []
            for at, (item, part) in enumerate(zip(target.elts, items, strict=True)):
                earlier = {self._variables.get(node.id) for done in target.elts[:at] for node in _names_in(done)}
                safe = isinstance(part, Code) and not self.outputs.keys() - self._stores
                safe = safe and earlier.isdisjoint(node.id for node in _names_in(part.node))
                parts.append(part if safe else self.out.settle(part, f"new_{getattr(item, 'id', 'item')}"))
            for item, part in zip(target.elts, parts, strict=True):
                self._assign(item, part)
            return
        if not isinstance(place := self.value(target), View | Gathered):
            raise TypeError("only names, parameters and their parts can be assigned. Use ntl.where on a local tile.")
        self.out.store(place, value)

    def _make_assignable(self, statements: list[ast.stmt]) -> list[str]:
        """Gives a variable to each local that these statements assign."""
        names = [name for name in assigned_in(statements, self.find) if name not in self.outputs]
        for name in names:
            self._give_variable(name)
        return names

    def _give_variable(self, name: str) -> None:
        """Moves a local's value into its own variable of the kernel, so that a block can assign it."""
        value = self.values.get(name)
        own = (
            isinstance(value, Code) and isinstance(value.node, ast.Name) and value.node.id == self._variables.get(name)
        )
        if isinstance(value, Code | Symbol | int | float | tuple | View) and not own and name not in self.outputs:
            self._bind(name, value, varies=True)

    def _merge(self, names: Sequence[str], *outcomes: dict[str, object]) -> None:
        """Joins the locals after a loop or a branch. Only masks that name nothing from inside it still hold."""
        self.values = {name: value for values in outcomes for name, value in values.items()}
        for name in names:
            if self._assignments[name] > 1 and isinstance(value := self.values.get(name), Code):
                masks = dict.fromkeys(mask for values in outcomes for mask in getattr(values.get(name), "masks", ()))
                self.values[name] = Code(value.node, tuple(filter(_outlives_its_block, masks)))

    # ---- Statements

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        """Reads statements, and returns whether it has reached a `return`."""
        for position, node in enumerate(statements):
            self.out.origin = origin = Origin(self._helper.file, node.lineno)
            try:
                if isinstance(node, ast.If) and has_return([node]):
                    return self._if(node, list(statements[position + 1 :]))
                if self._statement(node):
                    return True
            except CompileError:
                raise
            except Exception as error:
                raise CompileError(f"{type(error).__name__}: {error}\n  {origin}") from None
        return False

    def _statement(self, node: ast.stmt) -> bool:
        out = self.out
        match node:
            case ast.Assign(targets, value):
                result = self.value(value)
                result = out.settle(result, "value") if len(targets) > 1 else result
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(ast.Name(name), annotation, value) if value:
                if isinstance(result := self.value(value), Code) and self.value(annotation) is tl.constexpr:
                    result = Code(name_node(constant := out.body.names.fresh(name)), settled=True), result.node
                    out.emit(ast.AnnAssign(name_node(constant), out.node(tl.constexpr), result[1], 1))
                    result = result[0]
                self._bind(name, result)
            case ast.AugAssign(target, op, value):
                old = self.value(target)
                new = self.binary(op, old, self.value(value))
                out.store(old, new) if isinstance(old, View | Gathered) else self._assign(target, new)
            case ast.Expr(value):
                if isinstance(result := self.value(value), Code) and not result.settled:
                    out.emit(ast.Expr(result.node))
            case ast.Assert(test, message):
                text = self.value(message) if message else ast.unparse(test)
                if not is_static(condition := self.value(test)):
                    out.emit(ast.Expr(out.call(tl.device_assert, condition, text)))
                elif not condition:
                    raise AssertionError(text)
            case ast.Return(value):
                if value and (result := self.value(value)) is not None:
                    if not self._depth:
                        raise SyntaxError("an application returns nothing. Assign the value to a parameter.")
                    if len(out.inside) > self._outer_blocks:
                        self._bind(_RESULT, result)
                    else:
                        self.values[_RESULT] = result
                return True
            case ast.If():
                return self._if(node, [])
            case ast.For() | ast.While() if not node.orelse:
                return self._for(node) if isinstance(node, ast.For) else self._while(node)
            case ast.FunctionDef(name) if not node.decorator_list:
                self.values[name] = self.closure(node)
            case ast.Pass():
                pass
            case _:
                raise SyntaxError(f"this {type(node).__name__.lower()} statement cannot be used in an application")
        return False

    def _if(self, node: ast.If, rest: list[ast.stmt]) -> bool:
        """Reads a branch. Triton cannot leave a helper early, so what follows a `return` goes into it as `rest`."""
        branches = [*node.body, *rest], [*node.orelse, *rest]
        if is_static(condition := self.value(node.test)):
            return self.block(branches[not condition])
        test = self.out.node(condition)
        names = self._make_assignable([node, *rest])
        self._assignments.update(assigned_in(rest, self.find))
        statement, before, outcomes = self.out.emit(ast.If(test, [], [])), self.values, []
        for branch, statements in zip(branches, (statement.body, statement.otherwise), strict=True):
            self.values = dict(before)
            with self.out.within(statement, statements):
                self.block(branch)
            outcomes.append(self.values)
        self._merge(names, *outcomes)
        return has_return([node])

    def _loop(
        self, statement: Statement, node: ast.For | ast.While, names: list[str], finish: Callable[[], None]
    ) -> bool:
        if has_return(node.body):
            raise SyntaxError("a loop that runs in the kernel cannot return")
        before = dict(self.values)
        with self.out.within(statement, statement.body):
            self.block(node.body)
            finish()
        self.out.hoist_loads(statement)
        self._merge(names, before, self.values)
        return False

    def _for(self, node: ast.For) -> bool:
        call = node.iter
        function = self.value(call.func) if isinstance(call, ast.Call) else None
        if not isinstance(call, ast.Call) or not any(function is kind for kind in (range, tl.range, tl.static_range)):
            for item in self.sequence(self.value(call)):
                self._assign(node.target, item)
                if self.block(node.body):
                    return True
            return False
        if not isinstance(node.target, ast.Name) or node.target.id in self.outputs:
            raise SyntaxError("the variable of a range must be a local name")
        args, target = self._positional(call.args), node.target.id
        steps = self.call(function, args, self._keywords(call.keywords))
        header = self.out.call(range, *(value for value, _ in args)) if isinstance(steps, range) else steps.node
        names, name = self._make_assignable(node.body), self.out.body.names.fresh(target)
        statement = self.out.emit(ast.For(name_node(name), header, [], []))

        limits = [value for value, _ in args]
        start, stop, step = (0, limits[0], 1) if len(limits) == 1 else (*limits, 1)[:3]
        known = (
            all(isinstance(limit, int | Symbol) for limit in (start, stop, step))
            and is_natural(start)
            and is_natural(step)
        )
        self.values[target] = of(Variable(name, "loop", extent=stop if known else None, lower=None if known else -1))
        if known and start == 0 and isinstance(stop, Symbol):
            self.out.body.stops.append(stop)
        if target in names:
            self._assignments[target] += 1
        return self._loop(statement, node, names, lambda: None)

    def _while(self, node: ast.While) -> bool:
        names, going = self._make_assignable(node.body), self.out.body.names.fresh("going")
        self.out.assign(going, self.value(node.test))
        statement = self.out.emit(ast.While(name_node(going), [], []))
        return self._loop(statement, node, names, lambda: self.out.assign(going, self.value(node.test)))

    # ---- Helpers

    def closure(self, node: ast.Lambda | ast.FunctionDef) -> Helper:
        given = node.args
        if given.vararg or given.kwarg or given.kwonlyargs or given.posonlyargs:
            raise SyntaxError("a function defined inside an application takes plain parameters only")
        defaults = [self.out.settle(self.value(default), "default") for default in given.defaults]
        defaults[:0] = [inspect.Parameter.empty] * (len(given.args) - len(defaults))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(p.arg, kind, default=d) for p, d in zip(given.args, defaults, strict=True)]
        return Helper(node, self._helper.file, inspect.Signature(parameters), self.find)

    def comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        if len(node.generators) != 1 or node.generators[0].ifs:
            raise SyntaxError("a comprehension in an application has one for, and no if")
        loop, before, found = node.generators[0], dict(self.values), []

        def unpack(target: ast.expr, value: object) -> None:
            if isinstance(target, ast.Name):
                self.values[target.id] = value
            for part, item in (
                zip(target.elts, self.sequence(value), strict=True) if isinstance(target, ast.Tuple) else ()
            ):
                unpack(part, item)

        for item in self.sequence(self.value(loop.iter)):
            unpack(loop.target, item)
            found.append(self.value(node.elt))
        self.values = before
        return tuple(found)

    def inline(self, helper: Helper, args: list[CallArgument], kwargs: dict[str, CallArgument]) -> Any:
        if self._depth >= _MAX_DEPTH:
            raise RecursionError(f"helpers nest more than {_MAX_DEPTH} deep")
        out, origin, is_application = self.out, self.out.origin, self._depth < 0
        bound = helper.signature.bind(*args, **kwargs).arguments
        frame, outputs = _Frame(self._context, helper, self._depth + 1), outputs_of(helper)
        lent: dict[Code, Code] = {}

        def lend(value: object, hint: str) -> object:
            """A helper with no outputs cannot change its caller's variables, so it needs no copies of them."""
            if isinstance(value, tuple):
                return rebuild(value, [lend(item, hint) for item in value])
            if isinstance(value, Code) and isinstance(value.node, ast.Name) and not outputs:
                lent[borrowed := replace(value, settled=True)] = value
                return borrowed
            return out.settle(value, hint) if isinstance(value, Code) else value

        def returned(value: object) -> object:
            if isinstance(value, tuple):
                return rebuild(value, list(map(returned, value)))
            return lent.get(value, value) if isinstance(value, Code) else value

        for name, parameter in helper.signature.parameters.items():
            value, written = (
                bound.get(name, (parameter.default, None)) if parameter.kind.name[:3] != "VAR" else (0, None)
            )
            if parameter.kind is parameter.VAR_POSITIONAL:
                value = tuple(lend(item, name) for item, _ in bound.get(name, ()))
            elif parameter.kind is parameter.VAR_KEYWORD:
                value = {key: lend(item, key) for key, (item, _) in bound.get(name, {}).items()}
            elif name in outputs and isinstance(written, ast.Name):
                self._give_variable(written.id)
                value = self.values.get(written.id, value)
                frame.outputs[name] = functools.partial(self._bind, written.id, varies=True)
            elif isinstance(value, View | Gathered) and (name in outputs or is_application):
                frame.outputs[name] = functools.partial(out.store, value)
                frame._stores.add(name)
            else:
                value = lend(value, name)
            frame.values[name] = self._context.naming.named(value)
        frame.block(helper.body)
        out.origin = origin
        self._context.unread.pop((id(frame), _RESULT), None)
        return returned(frame.values.get(_RESULT))


def _names_in(node: ast.AST) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name)]


def _outlives_its_block(mask: ast.expr) -> bool:
    uses = [use for use in placeholders_in(mask) if isinstance(use, Use)]
    return not any(use.access.is_dynamic for use in uses) and not _names_in(mask)


def read_application(application: Callable[..., object], bound: Sequence[object], naming: Naming) -> Body:
    """Returns the body of an application that is called with `bound`, its parameters and constants."""
    context = _Context(Emitter(), naming)
    nothing = Helper(
        ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Constant(None)),
        "",
        inspect.Signature(),
        vars().get,
    )
    values = [View(value).entered() if isinstance(value, Parameter) else value for value in bound]
    try:
        _Frame(context, nothing, -1).call(application, [(value, None) for value in values], {})
    except TypeError as error:
        raise CompileError(f"the application cannot be read: {error}") from None
    if context.unread and not context.out.has_side_effects:
        (_, name), origin = list(context.unread.items())[-1]
        outputs = ", ".join(value.name for value in bound if isinstance(value, Parameter))
        raise CompileError(
            f"{name} is assigned but never read, and nothing is stored. Assign one of {outputs}.\n  {origin}"
        )
    return context.out.body
