"""Every use of Triton's internals. The rest of the package sees only Triton's public names and the text of its IR.

`hooks` diverts launches to the tracer, and `kernels` reads what was launched. `frontend` makes a kernel's IR, and
`pipeline` takes that to a GPU's binary. `settings` and `identities` give Triton's part of a cache key.

A Triton that `versions` does not list gets a warning, and then fails safely: a missing name is reported here, an
unknown operation counts as a write, and each GPU binary's parameters are counted against those that we would pass.
"""

from ...errors import CompileError
from . import versions

try:
    from . import frontend, hooks, identities, kernels, pipeline, settings
except (ImportError, AttributeError) as error:
    raise CompileError(
        f"Triton lacks something that Tilewright needs: {error}. {versions.caution()}".strip()
    ) from error

__all__ = ["frontend", "hooks", "identities", "kernels", "pipeline", "settings", "versions"]
