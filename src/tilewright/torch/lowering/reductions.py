"""Rules for reductions."""

from __future__ import annotations

from ... import ops
from ...trace.calls import rule

rule("sum", autocast="float32 on GPUs")(ops.sum)
