"""Temporary hooks."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor


class StopPass(Exception):
    """Raised by a hook to end a forward pass once all required activations are available."""


class HookScope(ExitStack):
    """Hooks that are removed when a `with` block ends, also on an exception. The user's hooks are not modified."""

    def add_hook(self, point: Any, function: Callable[[Tensor], Tensor | None], *, first: bool = False) -> None:
        """Call `function` at a hook point, after the hooks already there unless `first`."""

        def hook(activation: Tensor, hook: Any) -> Tensor | None:
            return function(activation)

        vars(hook)["source"] = getattr(function, "source", None)
        existing_ids = {id(handle) for handle in point.fwd_hooks}
        point.add_hook(hook, prepend=first)
        (new_handle,) = (handle for handle in point.fwd_hooks if id(handle) not in existing_ids)
        self.callback(_remove_hook, point, new_handle)

    def add_pre_hook(self, module: Any, function: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        """Call `function(args, kwargs)` before a module; it may return new ones."""
        handle = module.register_forward_pre_hook(lambda _, *call: function(*call), with_kwargs=True)
        self.callback(handle.remove)

    def add_post_hook(self, module: Any, function: Callable[[Any, Any], Any]) -> None:
        """Call `function(first argument, output)` after a module; it may return a new output."""
        handle = module.register_forward_hook(lambda _, args, output: function(args[0], output), prepend=True)
        self.callback(handle.remove)


def _remove_hook(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
