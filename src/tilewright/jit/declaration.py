"""What the runtime is told of a function before it has any plans."""

from __future__ import annotations

from dataclasses import replace

from .. import _native
from ..plan.tree import Declared, Interface
from ..plan.values import CAPTURED, Form
from ..store.bundle import Contents


class Declaration:
    """The parameters that a function's plans take. Its configured twins share it."""

    def __init__(self, interface: Interface, owner: object) -> None:
        self._owner, self.captures = owner, False
        self._set(interface)

    def _set(self, interface: Interface) -> None:
        packed = Contents.of([(interface, [])]).pack()
        self.interface, self._packed, self.root = interface, packed, _native.Function.declare(packed, self._owner)

    def declare(self) -> _native.Function:
        """Returns a native function with no plans, whose misses go to the owner."""
        return _native.Function.declare(self._packed, self._owner)

    def start_capturing(self) -> None:
        """Adds a last parameter, for the tensors that the host code reaches through globals and attributes."""
        if not self.captures:
            hidden = Declared(CAPTURED, "keyword_only", Form("none"))
            self.captures = True
            self._set(replace(self.interface, parameters=(*self.interface.parameters, hidden)))
