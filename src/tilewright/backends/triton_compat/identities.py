"""Tells `store/identity.py` which parts of Triton's objects say what they are. The rest are caches and statistics."""

from __future__ import annotations

import operator

import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable

from ...store.identity import PARTS, Sourced

# A jitted function's `src` is what gets compiled, even if its file has changed since.
PARTS[JITCallable] = lambda jitted: Sourced(jitted.fn, f"{jitted.src} {getattr(jitted, 'noinline', None)}")
PARTS[tl.constexpr] = lambda constant: (constant.value,)
PARTS[Autotuner] = operator.attrgetter("fn", "configs", "keys", "early_config_prune", "perf_model", "configs_top_k")
PARTS[Heuristics] = operator.attrgetter("fn", "values")
PARTS[triton.Config] = operator.attrgetter("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook")
# In 3.6 it is a native class, and in 3.9 an `enum.Enum`.
PARTS[tl.PropagateNan] = lambda member: (type(member).__name__, member.name, member.value)
