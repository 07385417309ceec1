"""How each operator is treated, where its schema does not say. Any other has the default Rule."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Route(Enum):
    PASS = auto()  # it changes no values
    ALLOCATE = auto()
    DECOMPOSE = auto()  # it is made of other operators, which come back to the mode
    ENTER = auto()  # it is not PyTorch's own, so the operators inside it are followed
    COLLECTIVE = auto()
    RELOCATE = auto()  # it moves its arguments into a new buffer
    REPEAT = auto()  # on the twins


class Jump(Enum):
    """Where a little rounding can change a result by much."""

    CHOICE = auto()  # the real run takes its twin's answer
    STEP = auto()  # here and at a kink it keeps its own, and can then be far from its twin
    KINK = auto()


@dataclass(frozen=True)
class Rule:
    route: Route | None = None  # None leaves it to the schema
    ignores_self: bool = False  # it takes only a shape from its first argument
    is_exact: bool = False  # its result needs no twin
    overwrites: bool = False  # it does not read what it writes
    updates: bool = False  # it does read that, although it is not PyTorch's own
    also_writes: tuple[str, ...] = ()  # arguments that its schema calls read-only
    imports: bool = False  # its result may come from NumPy or a pickle
    is_cast: bool = False
    jump: Jump | None = None
    is_norm: bool = False  # clipping may take the gradients' norm with it
    scales_by: int = 0  # clipping may multiply by its second argument, to this power
    finds_overflow: bool = False  # a loss scaler may test the gradients with it
    is_singular: bool = False  # at some arguments, it magnifies an error without bound
    adds: bool = False  # a vector that it is given may be a bias
    is_product: bool = False  # PyTorch merges its operands' leading dimensions for it
    unmerges: bool = False  # the view that then gives the result those dimensions again
    batched_factors: tuple[str, ...] = ()  # the arguments that attention's q, k or v may be
    is_softmax: bool = False
    is_log_softmax: bool = False  # or it gives what that subtracts
    only_sends: bool = False  # other collectives write their first argument
    reduces_in_place: bool = False
    is_point_to_point: bool = False


# Each row has a namespace, the operators' names in it, and their rule.
TABLE: tuple[tuple[str, str, Rule], ...] = (
    # These give another name to memory, or only ask about it.
    (
        "aten",
        "unsafe_split unsafe_split_with_sizes record_stream resize_ is_pinned "
        "is_same_size _has_compatible_shallow_copy_type _fused_sdp_choice is_set_to",
        Rule(Route.PASS),
    ),
    ("aten", "view _unsafe_view", Rule(Route.PASS, unmerges=True)),
    ("aten", "set_ lift_fresh", Rule(Route.PASS, imports=True)),
    ("_c10d_functional", "wait_tensor _wrap_tensor_autograd", Rule(Route.PASS)),
    (
        "aten",
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
        Rule(Route.ALLOCATE),
    ),
    ("aten", "_cudnn_rnn_flatten_weight", Rule(Route.RELOCATE)),
    ("aten", "zeros ones _amp_update_scale_", Rule(is_exact=True)),
    ("aten", "zeros_like ones_like new_zeros new_ones", Rule(ignores_self=True, is_exact=True)),
    ("aten", "full_like new_full rand_like randn_like randint_like", Rule(ignores_self=True)),
    (
        "aten",
        "fill_ zero_ _foreach_zero_ index_put_ _index_put_impl_ index_copy_ index_fill_ scatter_ "
        "masked_fill_ masked_scatter_ normal_ uniform_ bernoulli_ random_ exponential_",
        Rule(overwrites=True),
    ),
    ("aten", "copy_ _foreach_copy_", Rule(overwrites=True, is_cast=True)),
    ("aten", "_to_copy _chunk_cat", Rule(is_cast=True)),
    (
        "aten",
        "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats "
        "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
        Rule(also_writes=("running_mean", "running_var")),
    ),
    ("aten", "topk sort argmax argmin", Rule(jump=Jump.CHOICE)),
    (
        "aten",
        "floor ceil round trunc sign sgn floor_ ceil_ round_ trunc_ sign_ sgn_",
        Rule(jump=Jump.STEP),
    ),
    ("aten", "threshold_backward hardtanh_backward leaky_relu_backward", Rule(jump=Jump.KINK)),
    (
        "aten",
        "linalg_vector_norm _foreach_norm norm dot sum max _foreach_powsum linalg__powsum",
        Rule(is_norm=True),
    ),
    ("aten", "mul_ _foreach_mul_ mul _foreach_mul", Rule(scales_by=1)),
    ("aten", "div_ _foreach_div_ div _foreach_div", Rule(scales_by=-1)),
    ("aten", "isinf isnan _amp_foreach_non_finite_check_and_unscale_", Rule(finds_overflow=True)),
    (
        "aten",
        "sqrt sqrt_ acos asin acosh atan2 _euclidean_dist _cdist_forward _linalg_eigh linalg_eig "
        "_linalg_svd linalg_inv_ex _linalg_solve_ex linalg_cholesky_ex linalg_qr linalg_lstsq "
        "linalg_pinv _linalg_slogdet _linalg_det linalg_lu_factor_ex linalg_solve_triangular "
        "cholesky_solve",
        Rule(is_singular=True),
    ),
    ("aten", "add add_ convolution", Rule(adds=True)),
    ("aten", "mm", Rule(is_product=True)),
    ("aten", "addmm", Rule(is_product=True, adds=True)),
    ("aten", "bmm", Rule(is_product=True, batched_factors=("self", "mat2"))),
    ("aten", "baddbmm", Rule(is_product=True, batched_factors=("batch1", "batch2"))),
    ("aten", "_softmax _safe_softmax", Rule(is_softmax=True)),
    ("aten", "_log_softmax logsumexp", Rule(is_log_softmax=True)),
    ("_C", "rotary_embedding fused_add_rms_norm", Rule(updates=True)),
    ("_vllm_fa2_C", "varlen_fwd", Rule(updates=True)),
    ("_vllm_fa3_C", "fwd", Rule(updates=True)),
    ("c10d", "barrier monitored_barrier_", Rule(Route.PASS)),
    ("c10d", "check_for_nan", Rule(only_sends=True)),
    ("c10d", "allreduce_ allreduce_coalesced_ reduce_", Rule(reduces_in_place=True)),
    ("c10d", "send", Rule(only_sends=True, is_point_to_point=True)),
    ("c10d", "recv_ recv_any_source_", Rule(is_point_to_point=True)),
    # With no shadow run, only these functions of Python's are seen.
    ("python", "topk argmax argmin sort argsort", Rule(jump=Jump.CHOICE)),
    (
        "python",
        "relu relu_ relu6 leaky_relu hardtanh threshold max_pool1d max_pool2d max_pool3d clamp abs",
        Rule(jump=Jump.KINK),
    ),
)
RULES = {f"{space}::{name}": rule for space, names, rule in TABLE for name in names.split()}
DEFAULT_RULE = Rule()

# In any operator: kernels insist on fp32 here, and overflow is the real run's to find.
NARROW_ARGUMENTS = {"found_inf", "grad_scale", "state_steps"}


def rule_for(name: str) -> Rule:
    return RULES.get(name, DEFAULT_RULE)
