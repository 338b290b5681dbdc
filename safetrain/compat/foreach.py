"""Operators that work on a list of tensors in one launch. Each list must have at least one."""

from safetrain.compat.lookup import function

_FEATURE = "updating many tensors at once"
add_ = function("torch._foreach_add_", _FEATURE)
clamp_min_ = function("torch._foreach_clamp_min_", _FEATURE)
copy_ = function("torch._foreach_copy_", _FEATURE)
div = function("torch._foreach_div", _FEATURE)
div_ = function("torch._foreach_div_", _FEATURE)
lerp_ = function("torch._foreach_lerp_", _FEATURE)
mul = function("torch._foreach_mul", _FEATURE)
mul_ = function("torch._foreach_mul_", _FEATURE)
sqrt_ = function("torch._foreach_sqrt_", _FEATURE)
