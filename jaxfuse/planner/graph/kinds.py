"""The kinds of equation that have no rule, or that several passes tell apart, by their names."""

# Calls, each with the parameter that holds its body. Plain ones have no rules of their own, so they
# may be inlined even before JAX has transformed the program.
PLAIN_CALLS = {
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "fuse": "call_jaxpr",
    "jit": "jaxpr",
}
CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
CHECKPOINT = "remat2"
CALLS = PLAIN_CALLS | CUSTOM_CALLS | {CHECKPOINT: "jaxpr"}

# Markers only return their operands.
OWN_MARKER = "jaxfuse_marker"
MARKERS = frozenset(["name", OWN_MARKER, "stop_gradient", "copy", "stage"])
DONATED = "jaxfuse_donated"  # the name that marks a donated input

FOREIGN = "foreign"  # stands for the name of a library's primitive, which could be one of JAX's
HIGH_LEVEL = "call_hi_primitive"  # which JAX itself replaces by a function before it lowers
RECHECK = "recheck"  # control flow of the planner's own, whose bodies XLA runs as they are
TRAP = "trap"  # hands on its first input, but only XLA knows the result where its second holds
HOST_CALL = "pure_callback"

CUSTOM_OP = "jaxfuse_elementwise"
LOOPS = frozenset(["scan", "while"])
MATRIX_PRODUCTS = frozenset(["dot_general", "ragged_dot_general", "scaled_dot"])
CONVOLUTION = "conv_general_dilated"
LIBRARY_CALLS = MATRIX_PRODUCTS | {
    CONVOLUTION, "fft", "sort", "top_k", "cholesky", "lu", "qr", "eigh", "svd", "triangular_solve"
}  # fmt: skip
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
JOINS = frozenset(["concatenate", "stack"])
SUMMING_SCATTERS = frozenset(["scatter-add", "scatter-sub"])
RESHARDINGS = frozenset(["reshard", "sharding_constraint"])


def is_random(kind: str) -> bool:
    return kind.startswith("random_")
