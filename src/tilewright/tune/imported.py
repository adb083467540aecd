"""Applies the results of tuning files in `prepare`, and warns of those that were meant to apply and do not.

A file usually holds a whole cache, so most of its entries are for other functions, targets or sizes. Those are passed
over in silence, unless they are all that the file has for something that is being prepared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..log import warn
from ..plan.expr import next_power_of_2
from ..plan.tuning import Subject, TuningResult, results_for, show_labels
from ..trace.choices import Scope
from ..trace.record import Trace

_LISTED = 4  # the most entries that one warning names

Uses = dict[TuningResult, list[Scope]]  # for each entry, the scopes that took its winner and ran to their end


def trace_with_results(
    results: Sequence[TuningResult], explore: Callable[[Sequence[TuningResult]], list[Trace]], expected: bool
) -> list[Trace]:
    """Returns what `explore` traces, given the results whose winners are still offered.

    With `expected`, the results were given for this very function, so it also warns if none is for its choices.
    """
    skipped: dict[TuningResult, str] = {}
    while True:
        # What is offered is known only after tracing. A winner is taken whole or not at all, hence the repeat.
        traces = explore([result for result in results if result not in skipped])
        scopes = [scope for trace in traces for scope in trace.tracer.scopes if scope.preference]
        uses: Uses = defaultdict(list)
        for scope in scopes:
            if scope.completed and scope.preference and scope.preference.result:
                uses[scope.preference.result].append(scope)
        # Options may depend on the sizes, so it is enough that one path of its bucket offers a winner.
        objections = {result: [_objection(result, scope) for scope in users] for result, users in uses.items()}
        if not (unoffered := {result: reasons[0] for result, reasons in objections.items() if all(reasons)}):
            break
        skipped |= unoffered

    if results:
        subjects = list(dict.fromkeys(scope.subject() for scope in scopes))
        messages = [*_about_skipped(skipped, uses), *_about_rivals(results, skipped, uses)]
        messages += _about_unmatched([result for result in results if result not in skipped], subjects, uses)
        if expected and subjects and not (uses or messages):
            names = ", ".join(dict.fromkeys(subject.name for subject in subjects))
            messages.append(f"the tuning files have no result for {names}, so the defaults are built.")
        for message in messages:
            warn(message)
    return traces


def _describe(result: TuningResult) -> str:
    subject = result.key.subject
    signature = subject.signature if subject.signature.startswith("(") else f"({subject.signature})"
    return f"{subject.name}{signature} on {subject.target} for sizes up to {result.key.bucket}"


def _objection(result: TuningResult, scope: Scope) -> str:
    """Returns why a scope could not take a result's winner, or "" if it could."""
    offered: dict[str, tuple[str, ...]] = {name: (label,) for name, label in scope.single_options.items()}
    offered |= {name: choice.options for name, choice in scope.choices.items()}
    for name, label in result.winner:
        if name not in offered:
            return f"there is no choice named {name!r}, only {', '.join(offered)}"
        if label not in offered[name]:
            return f"its winner {show_labels(((name, label),))} is not offered, only {'; '.join(offered[name])}"
    return ""


def _same_calls(a: TuningResult, b: TuningResult) -> bool:
    """Whether two results are for the same calls, if their functions are known only by name."""
    return a.key.anonymous() == b.key.anonymous()


def _about_skipped(skipped: dict[TuningResult, str], uses: Uses) -> Iterable[str]:
    for result, reason in skipped.items():
        # If a namesake's winner was offered in its place, this one was another function's.
        if not (result.by_name and any(_same_calls(result, used) for used in uses)):
            yield f"the tuning result for {_describe(result)} is skipped: {reason}. Tune and export again."


def _about_rivals(results: Sequence[TuningResult], skipped: dict[TuningResult, str], uses: Uses) -> Iterable[str]:
    """Tells where a match by name had to pick among the results of several functions."""
    for used, (scope, *_) in uses.items():
        if used.by_name and used.key.subject != scope.subject():
            rivals = (result for result in results_for(scope.subject(), results) if result not in skipped)
            if any(_same_calls(rival, used) and _differs_in_options_only(rival, used) for rival in rivals):
                yield (
                    f"a tuning file of an earlier Tilewright has several results for {_describe(used)}, and cannot "
                    f"tell which is this function's. {show_labels(used.winner)} is taken. Tune and export again."
                )


def _differs_in_options_only(a: TuningResult, b: TuningResult) -> bool:
    return dict(a.winner).keys() == dict(b.winner).keys() and dict(a.winner) != dict(b.winner)


def _about_unmatched(results: Sequence[TuningResult], subjects: Sequence[Subject], uses: Uses) -> Iterable[str]:
    """Tells of each function that has entries under its name, none of which applies, and of impossible buckets."""
    by_function: dict[tuple[str, str], list[Subject]] = defaultdict(list)
    for subject in subjects:
        by_function[subject.name, subject.identity].append(subject)
    served = {scope.subject() for scopes in uses.values() for scope in scopes}
    for (name, _), variants in by_function.items():
        owner = name, variants[0].library
        unused = [r for r in results if r not in uses and (r.key.subject.name, r.key.subject.library) == owner]
        if served.intersection(variants):
            unused = [result for result in unused if _has_impossible_bucket(result)]
        if unused:
            lines = [f"\n  {_describe(result)}: {_mismatch(result, variants)}" for result in unused[:_LISTED]]
            rest = f"\n  and {len(unused) - _LISTED} more" * (len(unused) > _LISTED)
            yield f"these tuning results for {name} apply to nothing that is prepared:{''.join(lines)}{rest}"


def _has_impossible_bucket(result: TuningResult) -> bool:
    return any(size != next_power_of_2(size) for size in result.key.bucket)


def _mismatch(result: TuningResult, variants: Sequence[Subject]) -> str:
    """Returns why a result serves none of the signatures and targets for which its namesake was traced."""
    tuned = result.key.subject
    if _has_impossible_bucket(result):
        return "the sizes of a bucket must be powers of two"
    if not (tuned.library or result.by_name or tuned.identity == variants[0].identity):
        return "it was tuned for other source code, so tune and export again"
    if tuned.target not in (targets := dict.fromkeys(subject.target for subject in variants)):
        return f"the target is {' or '.join(targets)}"
    if tuned.signature not in (signatures := dict.fromkeys(subject.signature for subject in variants)):
        return f"the arguments are {' or '.join(signatures)}"
    return "the specs allow no call in that bucket that its winner accepts"
