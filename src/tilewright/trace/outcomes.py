"""What a nested function can give its caller in `prepare`, and when two calls may share one exploration."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from ..plan.expr import Expr, build, leaf, postorder
from .facts import Facts
from .intervals import Impossible, Range, Variable, union
from .nesting import Site
from .record import Trace, with_callees

if TYPE_CHECKING:
    from .range_oracle import RangeOracle

_ALIGNMENT = 16  # the most that is kept of what an offset is a multiple of


def _substituted(roots: Sequence[Expr], leaves: Mapping[Expr, Expr]) -> list[Expr]:
    done = dict(leaves)
    for expr in postorder(roots, done):
        done[expr] = build(expr.op, *(done[operand] for operand in expr.operands)) if expr.operands else expr
    return [done[root] for root in roots]


def _variables(roots: Sequence[Expr]) -> list[Expr]:
    return [expr for expr in postorder(roots) if expr.op == "leaf"]


class Question:
    """A call's inputs and the facts about them. Calls that differ only in their variables' names have equal keys."""

    def __init__(
        self, site: Site, inputs: Sequence[Expr], device: Expr, facts: Facts, last_strides: Sequence[int]
    ) -> None:
        self.inputs, self.last_strides = list(inputs), tuple(last_strides)
        meanings: dict[Expr, Expr] = {}
        # The offset of the only view of a memory matters for its alignment alone, so all layers' weights look alike.
        views = Counter(tensor.memory for tensor in site.packer.tensors)
        for position, memory in site.packer.offsets.items():
            if views[memory] == 1:
                within = facts.range_of(inputs[position])
                wider = Range(0 if within.low >= 0 else -math.inf, multiple=math.gcd(within.multiple, _ALIGNMENT))
                self.inputs[position] = leaf(Variable(f"the offset of {memory.name}", wider, serial=object()))
                meanings[self.inputs[position]] = inputs[position]

        self.variables = _variables([device, *self.inputs])
        self.meanings = [meanings.get(variable, variable) for variable in self.variables]  # in the caller
        known = set(self.variables)
        self.facts = Facts({expr: it for expr, it in facts.given.items() if known.issuperset(_variables([expr]))})
        nameless = {
            variable: leaf(Variable(str(number), facts.range_of(variable), variable.real))
            for number, variable in enumerate(self.variables)
        }
        compound = [expr for expr in self.facts.given if expr.operands]
        renamed = _substituted([*self.inputs, *compound], nameless)
        about = frozenset(zip(renamed[len(inputs) :], map(facts.given.get, compound), strict=True))
        self.key: Hashable = site.callee, nameless[device], tuple(renamed[: len(inputs)]), about, self.last_strides


@dataclass
class Outcome:
    """Paths of a nested function whose results are equal, as expressions over the variables."""

    trace: Trace  # one of them
    outputs: list[Expr]
    ranges: dict[Expr, Range]  # of each variable, over all the paths


def _oracle(trace: Trace) -> RangeOracle:
    return cast("RangeOracle", trace.tracer.oracle)


def _outputs(trace: Trace) -> list[Expr]:
    assert trace.outputs
    return list(map(_oracle(trace).substitute, trace.outputs.exprs))


def _are_equal(a: Expr, b: Expr, facts: Facts) -> bool:
    if a is b or a.real or b.real:
        return a is b
    try:
        return bool(facts.range_of(build("eq", a, b)).low)
    except Impossible:  # no input takes the path
        return True


def _outcomes(traces: Sequence[Trace], variables: Sequence[Expr]) -> list[Outcome]:
    """Groups paths with one form. A path that has pinned a size joins those that have kept it symbolic."""
    outputs = {trace: _outputs(trace) for trace in traces}
    found, rest = [], list(traces)
    while rest:
        members, chosen = rest, []
        for position in range(len(outputs[rest[0]])):
            candidates = dict.fromkeys(outputs[trace][position] for trace in members)
            agreeing = {
                candidate: [t for t in members if _are_equal(candidate, outputs[t][position], _oracle(t).facts)]
                for candidate in candidates
            }
            chosen.append(max(agreeing, key=lambda candidate: len(agreeing[candidate])))
            members = agreeing[chosen[-1]]
        ranges = {
            v: functools.reduce(union, (_oracle(trace).facts.range_of(v) for trace in members)) for v in variables
        }
        found.append(Outcome(members[0], chosen, ranges))
        rest = [trace for trace in rest if trace not in members]
    return found


class Explored:
    """All the paths of a nested function for one `Question`."""

    def __init__(self, question: Question, traces: Sequence[Trace]) -> None:
        self.traces, self._variables = traces, question.variables
        by_form: dict[int, list[Trace]] = {}
        for trace in traces:
            if trace.outputs:
                by_form.setdefault(trace.outputs.form, []).append(trace)
        self.outcomes = [found for alike in by_form.values() for found in _outcomes(alike, self._variables)]
        refusals = (trace.refusal for trace in with_callees(traces) if trace.refusal)
        self.refusals = list({type(refusal): refusal for refusal in refusals}.values())

    def for_caller(self, outcome: Outcome, question: Question) -> tuple[list[Expr], dict[Expr, Range]]:
        """Returns an outcome's outputs and ranges over the variables of a call with an equal key."""
        meanings = dict(zip(self._variables, question.meanings, strict=True))
        ranges = {meanings[v]: within for v, within in outcome.ranges.items() if meanings[v] in question.variables}
        return _substituted(outcome.outputs, meanings), ranges
