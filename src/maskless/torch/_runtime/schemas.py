"""Holds the schemas of our operators. Exported programs hold these, so a released line never changes.

An operation that gains an input gets a subclass with a new name, and two new lines.
"""
# ruff: noqa: E501

import torch

LIBRARY = torch.library.Library("maskless", "DEF")
OVERLOAD = "typed"  # The default overloads are those of format 1.
_SCHEMAS = """
alpha_dropout.typed(Tensor? x, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float kept_shift, float dropped_value) -> Tensor[]
alpha_dropout_backward.typed(Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float kept_shift, float dropped_value, int[] wanted) -> Tensor[]
apply_mask.typed(Tensor? x, Tensor? mask, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, bool packed) -> Tensor[]
apply_mask_backward.typed(Tensor? mask, Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, bool packed, int[] wanted) -> Tensor[]
attention.typed(Tensor? query, Tensor? key, Tensor? value, Tensor? attn_mask, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float? scale, bool causal) -> Tensor[]
attention_backward.typed(Tensor? query, Tensor? key, Tensor? value, Tensor? attn_mask, Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float? scale, bool causal, int[] wanted) -> Tensor[]
bias_act_dropout.typed(Tensor? x, Tensor? bias, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str activation) -> Tensor[]
bias_act_dropout_backward.typed(Tensor? x, Tensor? bias, Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, str activation, int[] wanted) -> Tensor[]
bias_dropout_add.typed(Tensor? x, Tensor? bias, Tensor? residual, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, bool? contiguous=None) -> Tensor[]
bias_dropout_add_backward.typed(Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, bool? contiguous, int[] wanted) -> Tensor[]
dropout.typed(Tensor? x, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start) -> Tensor[]
dropout_add_norm.typed(Tensor? x, Tensor? x_bias, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float eps, bool centred, bool widens, ScalarType? out_dtype=None) -> Tensor[]
dropout_add_norm_backward.typed(Tensor? h, Tensor? weight, Tensor? d_out, Tensor? d_h, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float eps, bool centred, bool widens, ScalarType? out_dtype, int[] wanted) -> Tensor[]
dropout_backward.typed(Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, int[] wanted) -> Tensor[]
dropout_linear.typed(Tensor? x, Tensor? weight, Tensor? bias, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start) -> Tensor[]
dropout_linear_backward.typed(Tensor? x, Tensor? weight, Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, int[] wanted) -> Tensor[]
flash_attention.typed(Tensor? query, Tensor? key, Tensor? value, Tensor? attn_mask, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float? scale, bool causal) -> Tensor[]
flash_attention_backward.typed(Tensor? query, Tensor? key, Tensor? value, Tensor? attn_mask, Tensor? statistics, Tensor? d_out, Tensor? d_statistics, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float? scale, bool causal, int[] wanted) -> Tensor[]
scaled_dropout_add_norm.typed(Tensor? x, Tensor? x_bias, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? row_scale, Tensor? column_scale, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float eps, bool centred, bool widens, ScalarType? out_dtype=None) -> Tensor[]
scaled_dropout_add_norm_backward.typed(Tensor? h, Tensor? weight, Tensor? x, Tensor? x_bias, Tensor? row_scale, Tensor? column_scale, Tensor? d_out, Tensor? d_h, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float eps, bool centred, bool widens, ScalarType? out_dtype, int[] wanted) -> Tensor[]
softmax_dropout.typed(Tensor? x, Tensor? attn_mask, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float scale, bool causal, bool widens) -> Tensor[]
softmax_dropout_backward.typed(Tensor? x, Tensor? attn_mask, Tensor? d_out, Tensor? rng, float p, float kept_scale, int[] shared_axes, SymInt[] whole, SymInt[] start, float scale, bool causal, bool widens, int[] wanted) -> Tensor[]
keep_mask(Tensor key, SymInt[] shape, ScalarType dtype, bool packed, float p, float scale, int[] shared_axes, SymInt[] whole, SymInt[] start) -> Tensor
"""
ARGUMENTS: dict[str, list[str]] = {}  # It holds the names of each operator's arguments.
for _schema in _SCHEMAS.strip().splitlines():
    LIBRARY.define(_schema)
    _name, _, _parameters = _schema.partition(")")[0].partition("(")
    ARGUMENTS[_name] = [each.split()[1].partition("=")[0] for each in _parameters.split(",")]
