"""The `editing` context manager, which attaches hooks and checks that they fire."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.gating import GatedHookFunction, GateReader, SiteFilter
from tl_probing.hooks.token_hook import TokenHook, require_single_site
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.resid_mid import attach_edit
from tl_probing.lens.hook_points.sites import find_sites, make_never_fired_error
from tl_probing.lens.models.interface import Model

type AnyHook = tuple[str, Callable[..., Any]]


@contextmanager
def editing(model: Model, hooks: Iterable[AnyHook]) -> Iterator[Model]:
    """Attach hooks for the duration of a `with` block, like `model.hooks(fwd_hooks=hooks)`.

    In addition, it checks that every hook fires, and passes the model to the hooks. On a bridge, an edit at
    `hook_resid_mid` enters the residual stream.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        hooks: `(name, function)` pairs, such as `edit.at(site, pos=...)`.

    Yields:
        The model.

    Raises:
        ValueError: If a site is unknown or is a pattern, or a hook has not fired by the end of the block.
    """
    hooks = as_hook_list(hooks)
    for site, _ in hooks:
        require_single_site(site)
    unfired = dict.fromkeys(site for site, _ in hooks)
    if unfired:
        find_sites(model, list(unfired))
    points = model.hook_dict

    def call_hook(site: str, function: Callable[..., Any], activation: Tensor) -> Tensor:
        unfired.pop(site, None)
        edited = function(activation, hook=points[site])
        return activation if edited is None else edited

    with HookScope() as scope:
        for site, function in hooks:
            if isinstance(function, EditHook) and (gate := function.gate) is not None:
                (point,) = find_sites(model, gate.site).values()
                scope.add_hook(point, partial(GateReader(gate).bind(model), hook=point))
            if isinstance(function, TokenHook):
                function = function.bind(model)
            edit = partial(call_hook, site, function)
            # `get_hook_source` reads this, so that passes stay packed around this package's hooks.
            vars(edit)["source"] = function
            attach_edit(scope, model, points, site, edit)
        yield model
    if unfired:
        raise make_never_fired_error(list(unfired))


def as_hook_list(hooks: Any) -> list[AnyHook]:
    """Convert one hook or an iterable of hooks to a list, in which a conditional hook is `(site, EditHook)`."""
    hooks = list(hooks) if isinstance(hooks, Iterable) else [hooks]
    hooks = [tuple(hooks)] if len(hooks) == 2 and isinstance(hooks[0], str | SiteFilter) else hooks
    for hook in hooks:
        if not (isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1])):
            raise TypeError(f"hooks must be (name, function) pairs such as edit.at(site, pos=...), got {hook!r}.")
    return [hook[1].unwrap() if isinstance(hook[1], GatedHookFunction) else hook for hook in hooks]
