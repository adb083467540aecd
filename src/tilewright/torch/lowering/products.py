"""Rules for matrix products."""

from __future__ import annotations

from ... import ops
from ...trace.calls import rule

rule("matmul", autocast="lower")(ops.matmul)
rule("linear", autocast="lower")(ops.linear)
