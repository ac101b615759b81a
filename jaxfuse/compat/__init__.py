"""Every private JAX import and every difference between JAX versions, behind stable names."""

# ruff: noqa: F401
from jaxfuse.compat.building import (
    dce,
    eval_jaxpr,
    linearize,
    new_eqn,
    new_jaxpr,
    rebind,
    rewire,
    separate_consts,
    trace_flat,
    trace_in_place_of,
    trace_like,
    typed_constant,
)
from jaxfuse.compat.compiler_options import suggest_option
from jaxfuse.compat.configuration import (
    Config,
    configured,
    current_config,
    flag,
    jit_disabled,
    own_config,
    stage_constants,
)
from jaxfuse.compat.constants import spread_uniform_constants
from jaxfuse.compat.dispatch import (
    Tracer,
    call_for_shortcut,
    dispatcher,
    is_of_current_trace,
    jit_static_arguments,
    outside_any_trace,
)
from jaxfuse.compat.foreign_rules import ignores_vmap, is_elementwise, lowered_function
from jaxfuse.compat.origins import (
    all_under_vmaps,
    called_from,
    function_name,
    function_source,
    is_jitted_by_jax,
    is_user_filename,
    is_users_loop,
    library_line,
    under_vmaps,
    user_line,
    vmaps_around,
)
from jaxfuse.compat.own_rules import (
    Zero,
    define_call_rules,
    define_linearization,
    define_lowering,
    define_taylor_rule,
    donated_operands,
    emit_python_callback,
    for_module,
    instantiate_zeros,
)
from jaxfuse.compat.programs import (
    follow_process,
    no_rewrite,
    rewrite_in_process,
    rewrite_in_thread,
)
from jaxfuse.compat.reading import (
    HAS_RECORD_STAGE,
    SCAN_HOISTS_RESIDUALS,
    XLA_JOINS_FACTORS,
    DropVar,
    Jaxpr,
    abstractify,
    cache_while_alive,
    is_foreign,
    is_offloaded,
    is_plain_jit,
    key_impl_name,
    open_jaxpr,
    primitive_name,
    scan_counts,
)
from jaxfuse.compat.sharding import for_custom_partitioning, tiles_of, with_tiles
