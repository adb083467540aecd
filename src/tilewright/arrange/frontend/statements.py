"""Reads an application's statements into an `ir.Body`, with its helpers inlined. Start at `read_application`."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import triton.language as tl

from ...backends.source import rebuild
from ...errors import CompileError
from .algebra import Symbol, Variable, is_natural, of
from .constants import as_constant
from .emitter import Emitter, name_node
from .expressions import CallArgument
from .ir import Body, Statement
from .parameters import Naming, Parameter
from .scope import RESULT, Context, Scope
from .syntax import Helper, Origin, assigned_in, has_return, is_read_after, outputs_of
from .values import Code, Gathered, View, is_static, variables_of

_MAX_DEPTH = 32  # helpers within helpers


class _Frame(Scope):
    """Reads one call of the application or of a helper."""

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
                result, constexpr = self.value(value), ast.unparse(annotation).endswith("constexpr")
                if isinstance(result, Code) and self.value(annotation) is tl.constexpr:
                    constant = out.body.names.fresh(name)
                    out.emit(ast.AnnAssign(name_node(constant), out.node(tl.constexpr), result.node, 1))
                    out.definitions[constant] = result.node
                    result, constexpr = Code(name_node(constant), settled=True), True
                self._bind(name, result, constexpr=constexpr)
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
                        self._bind(RESULT, result)
                    else:
                        self.values[RESULT] = result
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
        if static_test := as_constant(test, self.out.definitions):
            self.out.body.static_branches.add(statement.node)
        for branch, statements in zip(branches, (statement.body, statement.otherwise), strict=True):
            self.values = dict(before)
            with self.out.within(statement, statements):
                self.block(branch)
            outcomes.append(self.values)
        self._merge(names, outcomes[0], outcomes[1], static_test)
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
        outlives = is_read_after(node, target, self._helper.body)
        if outlives:
            args = [(self.out.settle(value, "limit"), written) for value, written in args]
            self._declare_counter(target, [value for value, _ in args])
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
        counter = of(Variable(name, "loop", extent=stop if known else None, lower=None if known else -1))
        self.values[target] = counter
        if known and start == 0 and isinstance(stop, Symbol):
            self.out.body.stops.append(stop)
        if target in names:
            self._assignments[target] += 1

        def keep_last_value() -> None:
            if outlives and self.values[target] is counter:  # adding to 0 keeps the variable's type
                zero = ast.BinOp(name_node(self._variable(target)), ast.Mult(), ast.Constant(0))
                self._bind(target, Code(ast.BinOp(zero, ast.Add(), name_node(name))), varies=True)

        self._loop(statement, node, names, keep_last_value)
        # Triton's own variable is undefined after its loop, and so is whatever was derived from it.
        self.values = {
            key: value
            for key, value in self.values.items()
            if not any(variable.role == "loop" and variable.name == name for variable in variables_of(value))
        }
        return False

    def _declare_counter(self, name: str, limits: Sequence[object]) -> None:
        """Gives a loop's variable a variable of the kernel that outlives the loop, as wide as the loop's limits."""
        value = self.out.node(self.values.get(name, 0))
        for limit in limits:
            if not isinstance(limit, int) or abs(limit) >= 2**31:
                zero = ast.BinOp(self.out.call(tl.add, limit, 0), ast.Mult(), ast.Constant(0))
                value = ast.BinOp(value, ast.Add(), zero)
        self._assignments[name] += 1
        self._bind(name, Code(value), varies=True)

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
        self._context.unread.pop((id(frame), RESULT), None)
        return returned(frame.values.get(RESULT))


def read_application(application: Callable[..., object], bound: Sequence[object], naming: Naming) -> Body:
    """Returns the body of an application that is called with `bound`, its parameters and constants."""
    context = Context(Emitter(), naming)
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
