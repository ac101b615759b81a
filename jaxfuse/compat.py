"""Every private JAX import and every difference between JAX versions, behind stable names."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax._src import (
    ad_checkpoint,
    api_util,
    callback,
    checkify,
    config,
    core,
    effects,
    linear_util,
    literals,
    pjit,
    source_info_util,
    tree_util,
    util,
)
from jax._src.interpreters import ad, batching, mlir, pxla
from jax._src.interpreters import partial_eval as pe
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir
from jax._src.random import core as random_core
from jax._src.sharding_impls import GSPMDSharding, ShardingContext, UnspecifiedValue
from jax._src.state import discharge
from jax.experimental import jet
from jax.extend import core as extend_core

Jaxpr: TypeAlias = Any  # open or closed, which are one class from jax 0.11
Function = TypeVar("Function", bound=Callable[..., Any])

_BEFORE_0_11 = jax.__version_info__ < (0, 11)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")  # what is under it is a library
_CONTROL_FLOW = os.path.join("jax", "_src", "lax", "control_flow", "")
_VMAP = source_info_util.Transform("vmap")

# Whether a scan saves once, and not in each step, a residual computed from its constants alone.
SCAN_HOISTS_RESIDUALS = jax.__version_info__ < (0, 12, 2)

DropVar = core.DropVar
Tracer = core.Tracer
Zero = ad.Zero
abstractify = core.shaped_abstractify
emit_python_callback = callback.emit_python_callback
instantiate_zeros = ad.instantiate_zeros
name_p = ad_checkpoint.name_p
outside_any_trace = core.trace_state_clean

# So that an equation's line is the user's, and never one of ours.
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


def cache_while_alive(function: Function) -> Function:
    """Caches by arguments and JAX's configuration, for as long as the first argument lives."""
    cached: Any = util.weakref_lru_cache(function)
    return cached


# ---- JAX's configuration ----

Config: TypeAlias = tuple[tuple[str, Any], ...]
"""Values of some of JAX's options, by name."""

_OPTIONS: dict[str, Any] = config.config._value_holders

# These say where and when a trace runs, and not what it computes.
_PLACEMENT = (
    "check_vma", "eager_constant_folding", "jax_default_device", "jax_disable_jit",
    "jax_no_execution",
)  # fmt: skip
_TRACE_OPTIONS = tuple(
    name for name in config.trace_context_names() if name in _OPTIONS and name not in _PLACEMENT
)
_STAGED: Config = (("eager_constant_folding", False),)
# Options by which users make their own code stricter or more exact, at their defaults.
_DEFAULTS: Config = (
    *_STAGED,
    ("jax_allow_f16_reductions", True),
    ("jax_auto_pcast", True),
    ("jax_check_static_indices", False),
    ("jax_debug_key_reuse", False),
    ("jax_default_matmul_precision", None),
    ("jax_disable_jit", False),
    ("jax_error_checking_behavior_divide", "ignore"),
    ("jax_error_checking_behavior_nan", "ignore"),
    ("jax_error_checking_behavior_oob", "ignore"),
    ("jax_numpy_dtype_promotion", config.NumpyDtypePromotion.STANDARD),
    ("jax_numpy_rank_promotion", "allow"),
)
_WIDE_DTYPES = frozenset(map(np.dtype, (np.float64, np.int64, np.uint64, np.complex128)))


def current_config() -> Config:
    """All that a trace made now would depend on, for a user's function that is traced later."""
    return tuple((name, _OPTIONS[name].value) for name in _TRACE_OPTIONS)


@contextmanager
def configured(values: Config) -> Iterator[None]:
    """Gives options these values in this thread."""
    before = [(_OPTIONS[name], _OPTIONS[name].swap_local(value)) for name, value in values]
    try:
        yield
    finally:
        for option, value in reversed(before):
            option.set_local(value)


def own_config(*, x64: bool = True) -> AbstractContextManager[None]:
    """The context for tracing jaxfuse's own code, which no setting of the user's may change.

    With `x64` no dtype is narrowed, but the code must name each one, or it gets a wide default.
    """
    return configured((*_DEFAULTS, ("jax_enable_x64", x64)))


def stage_constants() -> AbstractContextManager[None]:
    """A context that stages operations on constants, even under `ensure_compile_time_eval`."""
    return configured(_STAGED)


def flag(name: str) -> bool:
    """A flag of `jax.config`, whose types declare none before jax 0.11."""
    return bool(getattr(jax.config, name))


def jit_disabled() -> bool:
    """Whether `jax.disable_jit` is in force."""
    return bool(config.disable_jit.value)


def _is_wide(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in _WIDE_DTYPES


def _has_wide_types(eqn: Any) -> bool:
    return any(_is_wide(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def _holds_wide_types(eqn: Any) -> bool:
    """Whether an equation has 64-bit values, at any depth."""
    return _has_wide_types(eqn) or any(map(_is_wide_body, core.jaxprs_in_params(eqn.params)))


@cache_while_alive
def _is_wide_body(jaxpr: Jaxpr) -> bool:
    return any(map(_holds_wide_types, jaxpr.eqns))


# ---- Reading jaxprs ----


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The equations of a closed or open jaxpr, and the values of its `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if _BEFORE_0_11:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def primitive_name(eqn: Any) -> str:
    """The name of an equation's primitive, also where jax 0.12 wraps it for a backward pass."""
    return str(getattr(eqn.primitive, "prim", eqn.primitive).name)


def is_foreign(eqn: Any) -> bool:
    """Whether its primitive is neither JAX's nor jaxfuse's, whatever it is called."""
    return getattr(eqn.primitive, "prim", eqn.primitive) not in _own_primitives()


@cache
def _own_primitives() -> frozenset[Any]:
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(("jax.", "jaxfuse."))]
    items = (item for module in modules for item in list(vars(module).values()))
    return frozenset(item for item in items if issubclass(type(item), core.Primitive))


def is_plain_jit(eqn: Any) -> bool:
    """Whether an equation is a `jit` that says nothing about shardings, layouts or the compiler."""
    params = eqn.params
    return (
        primitive_name(eqn) == "jit"
        and all(isinstance(s, UnspecifiedValue) for s in params["in_shardings"])
        and all(isinstance(s, UnspecifiedValue) for s in params["out_shardings"])
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
    )


def is_offloaded(eqn: Any) -> bool:
    """Whether an equation is under `compute_on`, which from jax 0.12 is a call of its own."""
    return getattr(eqn.ctx, "compute_type", None) is not None


def user_line(eqn: Any) -> str:
    """Where the user wrote an equation, as `file.py:12 (function)`, or "" if that is unknown.

    For one of a library's, it is the line that called the library, and failing that the library's.
    """
    frames = source_info_util.user_frames(eqn.source_info.traceback)
    own = next((frame for frame in frames if not _INSTALLED.match(frame.file_name)), None)
    return _line(own, os.path.basename(own.file_name)) if own else library_line(eqn)


def library_line(eqn: Any) -> str:
    """Where an installed package other than JAX wrote an equation, or "" if none did."""
    frame = source_info_util.user_frame(eqn.source_info.traceback)
    root = frame and _INSTALLED.match(frame.file_name)
    return _line(frame, frame.file_name[root.end() :]) if frame and root else ""


def _line(frame: Any, file_name: str) -> str:
    return f"{file_name}:{frame.start_line} ({frame.function_name})"


def is_users_loop(eqn: Any) -> bool:
    """Whether the user's own code called `scan` or its like, and not a function that holds one."""
    called = ""
    for file_name in _files(eqn):
        if source_info_util.is_user_filename(file_name):
            return _CONTROL_FLOW in called and not _INSTALLED.match(file_name)
        called = called if file_name.endswith("traceback_util.py") else file_name
    return False


def called_from(eqn: Any, caller: Any) -> Any:
    """JAX ends a traceback where a jaxpr begins. If that is before the user's code, it goes on."""
    own, outer = eqn.source_info.traceback, caller.source_info.traceback
    users = filter(source_info_util.is_user_filename, _files(eqn))
    if outer is None or not all(map(_INSTALLED.match, users)):
        return eqn
    return eqn.replace(source_info=eqn.source_info.replace(traceback=own + outer if own else outer))


def _files(eqn: Any) -> Iterator[str]:
    """Of an equation's traceback, from the innermost frame."""
    traceback = eqn.source_info.traceback
    return (code.co_filename for code in (traceback.raw_frames()[0] if traceback else ()))


def vmaps_around(eqn: Any) -> int:
    """How many `vmap`s made an equation, within its own jaxpr."""
    return int(eqn.source_info.name_stack.stack.count(_VMAP))


def under_vmaps(eqn: Any, count: int) -> Any:
    """The equation, as made by so many more."""
    names = source_info_util.NameStack((_VMAP,) * count) + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names)) if count else eqn


@cache_while_alive  # the caches of JAX go by a jaxpr's identity
def all_under_vmaps(jaxpr: Jaxpr, count: int) -> Jaxpr:
    body, _ = open_jaxpr(jaxpr)
    marked = body.replace(eqns=[under_vmaps(eqn, count) for eqn in body.eqns])
    return marked if body is jaxpr else jaxpr.replace(jaxpr=marked)


def key_impl_name(dtype: Any) -> str | None:
    """The generator behind a key dtype, such as "threefry2x32"; None for any other dtype."""
    return dtype._impl.name if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else None


def donated_operands(args: Sequence[Any]) -> Iterator[int]:
    """The positions of the operands of a lowering rule that the enclosing `jit` itself donates."""
    attributes_of: dict[Any, Any] = {}
    for position, value in enumerate(args):
        if not isinstance(value, ir.BlockArgument):
            continue
        function = value.owner.owner.operation
        if function not in attributes_of:
            has_attributes = function.name == "func.func" and "arg_attrs" in function.attributes
            attributes_of[function] = function.attributes["arg_attrs"] if has_attributes else None
        if attributes_of[function] is None:
            continue
        attributes = attributes_of[function][value.arg_number]
        if "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes:
            yield position


# ---- Other rules of a primitive ----


def lowered_function(eqn: Any, platform: str) -> Callable[..., list[Any]] | None:
    """The JAX function of its operands that an equation lowers through, if there is one."""
    primitive, avals = eqn.primitive, [atom.aval for atom in eqn.invars]
    if primitive is random_core.random_gamma_p and not any(avals[1].sharding.spec):
        return partial(_gamma_draws, eqn.params["log_space"])
    entry = mlir._platform_specific_lowerings[platform].get(primitive)
    rule = getattr(entry or mlir._lowerings.get(primitive), "rule", None)
    if getattr(rule, "__code__", None) is _LOWER_FUN:
        closure = inspect.getclosurevars(rule).nonlocals  # type: ignore[arg-type]
        function = partial(closure["fun"], **eqn.params)
        return function if closure["multiple_results"] else lambda *args: [function(*args)]
    if primitive.name == "call_hi_primitive":  # from jax 0.12, `searchsorted` for one
        return partial(primitive.to_lojax, **eqn.params)
    if decomposition := vars(random_core).get(f"_{primitive.name}_decomp"):
        # From jax 0.12, the rules of gamma and poisson pick their function by the types.
        params = {name: value for name, value in eqn.params.items() if name != "out_sharding"}
        sample = decomposition(*avals, eqn.outvars[0].aval, **params)
        return lambda key, parameter: [sample(jax.random.key_data(key), parameter)]
    return None


def _gamma_draws(log_space: bool, key: Any, shapes: Any) -> list[Any]:
    """JAX's own function flattens all keys and draws into one dimension, which hides the lanes."""
    if key.ndim:
        return list(jax.vmap(partial(_gamma_draws, log_space))(key, shapes))
    draw = partial(random_core._gamma_one, log_space=log_space)
    for _ in shapes.shape:
        draw = jax.vmap(draw)
    return [draw(jax.random.split(key, shapes.size).reshape(shapes.shape), shapes)]


_LOWER_FUN = mlir.lower_fun(abs).__code__


def is_elementwise(primitive: Any) -> bool:
    """Whether its batching rule says that each element of the result stands alone."""
    rule = batching.fancy_primitive_batchers.get(primitive)
    return getattr(rule, "func", None) is batching.broadcast_batcher


def ignores_vmap(eqn: Any) -> bool:
    """Whether an equation of one operand has one result for all lanes of a `vmap`."""
    if eqn.primitive not in batching.fancy_primitive_batchers:
        return False
    alone = trace_in_place_of(eqn, lambda x: rebind(eqn, [x]), [eqn.invars[0].aval])
    axis = batching.AxisData(core.no_axis_name, 2, None, None)
    return not any(batching.batch_jaxpr(alone, axis, [True], False)[1])


# ---- Building jaxprs ----


def trace_flat(
    function: Callable[..., Any], avals: Sequence[Any], user: Any, names: Sequence[str] | None
) -> Jaxpr:
    """Traces a function of arrays to a closed jaxpr. JAX's errors speak of `user` and `names`."""
    arg_names = None if names is None else tuple(names)
    info = core.DebugInfo("jaxfuse.fuse", api_util.fun_sourceinfo(user), arg_names, None)
    wrapped = linear_util.wrap_init(function, debug_info=info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, avals)
    return extend_core.ClosedJaxpr(jaxpr, consts)


def trace_like(eqn: Any, function: Callable[..., Any], avals: Sequence[Any]) -> Jaxpr:
    """Traces one of jaxfuse's own functions, to stand where an equation stood in the program.

    x64 is on if `avals` or the equation hold a 64-bit type. No other setting in force counts, so
    a product that is to have the equation's precision must name it.
    """
    x64 = any(map(_is_wide, avals)) or _holds_wide_types(eqn)
    with _in_place_of(eqn), own_config(x64=x64):
        return trace_flat(function, avals, function, None)


def trace_in_place_of(eqn: Any, function: Callable[..., Any], avals: Sequence[Any]) -> Jaxpr:
    """Traces someone else's function as JAX does to lower an equation, by the settings in force."""
    with _in_place_of(eqn), stage_constants():
        return trace_flat(function, avals, function, None)


@contextmanager
def _in_place_of(eqn: Any) -> Iterator[None]:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def new_jaxpr(
    invars: Sequence[Any],
    outvars: Sequence[Any],
    eqns: Sequence[Any],
    like: Jaxpr,
    consts: dict[Any, Any] | None = None,
) -> Jaxpr:
    """A closed jaxpr of these parts, which errors attribute to the same function as `like`."""
    like, consts = open_jaxpr(like)[0], consts or {}
    found = pe.make_jaxpr_effects(list(consts), invars, outvars, eqns)
    info = like.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr(list(consts), invars, outvars, eqns, found, info, like.is_high)
    return extend_core.ClosedJaxpr(jaxpr, list(consts.values()))


def new_eqn(primitive: Any, invars: Sequence[Any], outvars: Sequence[Any], **params: Any) -> Any:
    """An equation, with the effects of its `call_jaxpr` if it has one."""
    body = params.get("call_jaxpr")
    found = core.no_effects if body is None else core.positional_effects(body)
    return core.new_jaxpr_eqn(list(invars), list(outvars), primitive, params, found)


def rewire(eqn: Any, invars: Sequence[Any], outvars: Sequence[Any], **changes: Any) -> Any:
    """The same equation on other variables. Its effects on refs follow them."""
    if eqn.effects:
        moved = {id(old): new for old, new in zip(eqn.invars, invars, strict=True)}
        changes["effects"] = {
            e.replace(moved[id(e.input)]) if isinstance(e, effects.JaxprInputEffect) else e
            for e in eqn.effects
        }
    return eqn.replace(invars=list(invars), outvars=list(outvars), **changes)


def separate_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A closed jaxpr that takes its constants as leading inputs, and those constants."""
    return pe.separate_consts(jaxpr) if jaxpr.consts else (jaxpr, [])


def dce(closed_jaxpr: Jaxpr) -> Jaxpr:
    """Drops the equations that no output and no effect needs. All inputs stay."""
    jaxpr, consts = open_jaxpr(closed_jaxpr)
    pruned, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return extend_core.ClosedJaxpr(pruned, consts)


def rebind(eqn: Any, args: Iterable[Any], **param_overrides: Any) -> list[Any]:
    """Stages an equation on `args` in its own context, under its own names and source line."""
    return _bind(eqn, args, {**eqn.params, **param_overrides}, _STAGED)


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
    """Applies an open jaxpr. Unlike JAX's own, it keeps the types of a local `enable_x64`."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    last_use = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _bind(eqn, map(read, eqn.invars), eqn.params), strict=True))
        for atom in eqn.invars:  # run eagerly, these are whole arrays
            if last_use[id(atom)] is eqn and not isinstance(atom, core.Literal):
                values.pop(atom, None)
    return [read(atom) for atom in jaxpr.outvars]


def _bind(eqn: Any, args: Iterable[Any], params: dict[str, Any], options: Config = ()) -> list[Any]:
    # An equation does not record x64, on which the types of NumPy operands and of some results
    # depend. One with a body is never narrowed, since its own types do not tell what is inside.
    if _has_wide_types(eqn):
        options = (*options, ("jax_enable_x64", True))
    elif config.enable_x64.value and next(core.jaxprs_in_params(params), None) is None:
        options = (*options, ("jax_enable_x64", False))
    with _in_place_of(eqn), configured(options):
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def typed_constant(value: Any, dtype: Any) -> Any:
    """A NumPy value of `dtype`, which JAX does not narrow where x64 is off."""
    array = np.asarray(value, dtype)
    return literals.TypedNdArray(array, core.ShapedArray(array.shape, array.dtype))


def linearize(
    jaxpr: Jaxpr, nonzero: Sequence[bool], is_vjp: bool
) -> tuple[Jaxpr, Jaxpr, list[bool]]:
    """Splits a jaxpr without constants into two closed ones, and says which tangents result.

    The first maps inputs to (*outputs, *residuals), and the second (*residuals, *tangents) to the
    nonzero tangents of the outputs.
    """
    primal, _, nonzero_out, forwarded, tangent = ad.linearize_jaxpr(
        jaxpr, nonzero, allow_fwds=False, is_vjp=is_vjp
    )
    # From jax 0.11 "structured" residuals follow the tangents.
    body, consts = open_jaxpr(tangent)
    first, last = len(forwarded), len(forwarded) + sum(nonzero)
    invars = [*body.invars[:first], *body.invars[last:], *body.invars[first:last]]
    bound = dict(zip(body.constvars, consts, strict=True))
    return primal, new_jaxpr(invars, body.outvars, body.eqns, body, bound), list(nonzero_out)


# ---- Rules of a call primitive ----


def define_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(is_vjp, nonzero, *args, **params)` gives (outputs, nonzero, residuals, linear map)."""

    def with_structured_residuals(*args: Any, **params: Any) -> Any:
        outputs, nonzero, residuals, linear = rule(*args, **params)
        return outputs, nonzero, residuals, None, lambda saved, _, *dots: linear(saved, *dots)

    ad.primitive_linearizations[primitive] = rule if _BEFORE_0_11 else with_structured_residuals


def define_taylor_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(expand, primals, series, **params)`, where `expand` applies `jet` to a function."""
    jet.jet_rules[primitive] = partial(rule, partial(jet.jet, factorial_scaled=False))


def define_call_rules(primitive: Any, before_split: Callable[[Jaxpr], Jaxpr]) -> None:
    """Makes `primitive` transform as a call of its `call_jaxpr`, whatever else its params hold.

    `before_split` prepares the jaxpr whenever partial evaluation is about to cut it in two.
    """
    if _BEFORE_0_11:
        _define_call_rules_before_0_11(primitive)
    else:
        vars(extend_core)["register_call_primitive_rules"](primitive)
    split = pe.custom_partial_eval_rules[primitive]
    split_by_policy = pe.partial_eval_jaxpr_custom_rules[primitive]

    def partial_eval(*args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        return split(*args, call_jaxpr=before_split(call_jaxpr), **params)

    def checkpoint(policy: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
        params = {**eqn.params, "call_jaxpr": before_split(eqn.params["call_jaxpr"])}
        return split_by_policy(policy, unknown, instantiated, eqn.replace(params=params))

    def batch(axis: Any, args: Any, dims: Any, *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        if all(dim in (0, None) for dim in dims):
            # vmap will want the batch in front again. Out there, XLA would have to transpose it.
            jaxpr, batched = batching.batch_jaxpr(call_jaxpr, axis, [d == 0 for d in dims], False)
            out_dims = tuple(0 if is_batched else None for is_batched in batched)
        else:
            jaxpr, out_dims = batching.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
        return primitive.bind(*args, call_jaxpr=all_under_vmaps(jaxpr, 1), **params), list(out_dims)

    def typecheck(context: Any, *atoms: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
        return core.custom_typechecks[core.closed_call_p](context, *atoms, call_jaxpr=call_jaxpr)

    batching.fancy_primitive_batchers[primitive] = batch
    pe.custom_partial_eval_rules[primitive] = partial_eval
    pe.partial_eval_jaxpr_custom_rules[primitive] = checkpoint
    core.custom_typechecks[primitive] = typecheck
    checkify.error_checks[primitive] = partial(_checkify_call, primitive)


def _checkify_call(primitive: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    first_operand = len(args) - len(call_jaxpr.in_avals)
    *context, error, enabled = args[:first_operand]  # jax 0.11 added the context
    error_leaves, error_tree = jax.tree.flatten(error)
    operands = [*error_leaves, *args[first_operand:]]
    checked, out_tree, _ = checkify.jaxpr_to_checkify_jaxpr(
        *context, call_jaxpr, enabled, error_tree, *map(jax.typeof, operands)
    )
    return jax.tree.unflatten(out_tree, primitive.bind(*operands, call_jaxpr=checked, **params))


def _define_call_rules_before_0_11(primitive: Any) -> None:
    def call(jaxpr: Jaxpr, args: Iterable[Any], params: dict[str, Any]) -> list[Any]:
        return list(primitive.bind(*args, call_jaxpr=jaxpr, **params))

    def jvp(primals: Any, tangents: Any, *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        live = [type(tangent) is not Zero for tangent in tangents]
        jaxpr, live_out = ad.jvp_jaxpr(call_jaxpr, live, False)
        results = iter(call(jaxpr, [*primals, *util.partition_list(live, tangents)[1]], params))
        outputs = [next(results) for _ in live_out]
        zeros = [Zero(aval.to_tangent_aval()) for aval in call_jaxpr.out_avals]
        return outputs, [next(results) if on else zero for on, zero in zip(live_out, zeros)]

    def transpose(cotangents: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> None:
        known, specs = ad.project_accums(args)
        operands, tree = jax.tree.flatten((known, cotangents))
        avals = tuple(map(jax.typeof, operands))
        jaxpr, out_tree = pjit._transpose_jaxpr_fancy(call_jaxpr, tree, avals, specs)
        for arg, cotangent in zip(args, out_tree.unflatten(call(jaxpr, operands, params))):
            if isinstance(arg, ad.ValAccum):
                arg.accum(cotangent)

    def partial_eval(trace: Any, *tracers: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        unknown = [not tracer.is_known() for tracer in tracers]
        now, later, unknown_out, _, forwarded = pe.partial_eval_jaxpr_nounits_fwd(
            call_jaxpr, unknown, False
        )
        ready, waiting = util.partition_list(unknown, tracers)
        known = [tracer.pval.get_known() for tracer in ready]
        outputs, computed = util.split_list(call(now, known, params), [unknown_out.count(False)])
        residuals = util.subs_list(forwarded, known, computed)
        operands = [*map(trace.new_instantiated_const, residuals), *waiting]
        results = [pe.JaxprTracer(trace, pe.PartialVal.unknown(a), None) for a in later.out_avals]
        recipe = pe.new_eqn_recipe(
            trace, operands, results, primitive, {**params, "call_jaxpr": later},
            core.positional_effects(later), source_info_util.current(),
        )  # fmt: skip
        for result in results:
            result.recipe = recipe
        if effects.partial_eval_kept_effects.filter_in(later.effects):
            trace.effect_handles.append(pe.EffectHandle(operands, recipe))
        return util.merge_lists(unknown_out, outputs, results)

    def discharge_refs(avals: Any, _: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        results = iter(call(discharge.discharge_state(call_jaxpr), args, params))
        outputs = [next(results) for _ in call_jaxpr.out_avals]
        is_ref = [isinstance(aval, jax.ref.AbstractRef) for aval in avals]
        return [next(results) if ref else None for ref in is_ref], outputs

    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, core.positional_effects(call_jaxpr))
    )
    ad.primitive_jvps[primitive] = jvp
    ad.fancy_transposes[primitive] = transpose
    pe.custom_partial_eval_rules[primitive] = partial_eval
    discharge.register_discharge_rule(primitive)(discharge_refs)
    tables: list[Any] = [pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]
    for rules in tables:
        rules[primitive] = rules[core.closed_call_p]


def define_lowering(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(platform, ctx, *args, **params)` lowers each call afresh, for each of its platforms."""

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        # JAX's own dispatch by platform fails on the tuple that it gives a rule with no cache.
        ctx.avals_out = list(ctx.avals_out)  # not in a copy, which would keep the effects' tokens
        platforms = ctx.platforms or ctx.module_context.platforms
        rules: Any = {platform: partial(rule, platform) for platform in platforms}
        found = params["call_jaxpr"].effects
        with stage_constants():
            return mlir.lower_per_platform(ctx, primitive.name, rules, None, found, *args, **params)

    mlir.register_lowering(primitive, lower, cacheable=False)


# ---- Sharding ----


def tiles_of(sharding: Any, rank: int) -> np.ndarray:
    """The numbers of the devices by the tile that they hold. Further dimensions list copies."""
    tiling = sharding._to_xla_hlo_sharding(rank)
    if not tiling.is_tiled():
        return np.zeros((1,) * (rank + 1), int)
    return np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())


def with_tiles(sharding: Any, tiles: np.ndarray) -> Any:
    """A sharding over the same devices, from tiles whose last dimension lists copies."""
    copies = [xla_client.OpSharding.Type.REPLICATED]
    tiling = xla_client.HloSharding.subgroup_with_device_ordering(tiles, copies)
    return GSPMDSharding(sharding._device_assignment, tiling)


def for_custom_partitioning(ctx: Any) -> Any:
    """A lowering context in which `custom_partitioning` hands over plain tilings.

    It insists on devices, but then only counts them. Asking `jit` for the real ones would tie
    every fused program to its devices and to a single mesh.
    """
    count = ctx.module_context.axis_context.num_devices
    context = ShardingContext(count, (jax.local_devices()[0],) * count)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


# ---- Dispatch ----

# JAX does not record within which trace it began one of these, so each counts as the current one's.
_ORPHANED_TRACES = ("custom_jvp", "custom_vjp", "shard_map")


def is_of_current_trace(value: Any) -> bool:
    """Whether a value is a tracer of the trace in progress, or of one that was begun within it."""
    trace = value._trace if isinstance(value, Tracer) else None
    while trace is not None and trace is not core.trace_ctx.trace:
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        if info is not None and info.traced_for.startswith(_ORPHANED_TRACES):
            return True
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def jit_static_arguments(fun: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static positions and names of a jitted function; none for any other callable."""
    if not isinstance(fun, _jax.PjitFunction) or not hasattr(fun, "_jit_info"):  # lost in a copy
        return (), ()
    return fun._jit_info.static_argnums, fun._jit_info.static_argnames


def call_for_shortcut(jitted: Any, *args: Any) -> tuple[Any, Any]:
    """Calls a jitted function. Also gives what C++ needs to repeat the call by itself, or None."""
    result, shortcut, *_ = jitted._cache_miss(*args)
    return result, shortcut


def dispatcher(
    name: str,
    describe: Callable[[Any], Any],
    call: Callable[..., tuple[Any, Any]],
    static_argnums: Sequence[int],
    static_argnames: Sequence[str],
) -> Any:
    """`jax.jit`'s C++ dispatcher in front of `call`, which returns (result, shortcut).

    Once `call` has returned a shortcut from `call_for_shortcut`, like arguments run that
    executable with no Python at all. Its operands must be their leaves, keywords in sorted order.
    `describe` gives the dispatcher its docstring and other attributes.
    """

    @describe
    def function(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)[0]

    def cache_miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        return *call(*args, **kwargs), False

    front = _jax.pjit(
        name, function, cache_miss, static_argnums, static_argnames, pxla.JitGlobalCppCacheKeys(),
        tree_util.dispatch_registry, pxla.cc_shard_arg, _jax.PjitFunctionCache(),
    )  # fmt: skip
    describe(front)
    front._fun = function  # which the search for a NaN's origin calls
    return front


def offer_lowering(front: Any, **jit_options: Any) -> None:
    """Makes `.lower`, `.trace` and `.eval_shape` of a dispatcher those of a `jit` around it."""
    jitted: Any = jax.jit(front._fun, **jit_options)
    front._jit_info = jitted._jit_info
