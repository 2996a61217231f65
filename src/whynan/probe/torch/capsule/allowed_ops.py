"""The only ops that a capsule may run. Each computes on its arguments, and touches no file, process or pointer."""

from __future__ import annotations

from typing import Any

from ..base import internals

_LISTED = """
abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
ceil clamp clamp_max clamp_min clone copy cos cosh digamma div elu elu_backward eq erf erfc erfinv exp exp2 expm1 fill
floor floor_divide fmax fmin fmod frac ge gelu gelu_backward glu glu_backward gt hardsigmoid hardsigmoid_backward
hardswish hardswish_backward hardtanh hardtanh_backward hypot isinf isnan le leaky_relu leaky_relu_backward lerp lgamma
log log10 log1p log2 log_sigmoid_backward log_sigmoid_forward logaddexp logical_and logical_not logical_or logit
logit_backward lt masked_fill maximum minimum mish mish_backward mul nan_to_num ne neg pow _prelu_kernel
_prelu_kernel_backward reciprocal relu remainder round rsqrt rsub sgn sigmoid sigmoid_backward sign silu silu_backward
sin sinh softplus softplus_backward sqrt sub tan tanh tanh_backward threshold threshold_backward _to_copy trunc where
xlogy zero native_dropout_backward

all amax amin any argmax argmin cumprod cumsum linalg_vector_norm logcumsumexp logsumexp max mean median min nansum
norm prod sort std std_mean sum topk trace var var_mean _log_softmax _log_softmax_backward_data _safe_softmax _softmax
_softmax_backward_data

addbmm addmm addmv baddbmm bmm dot mm mv convolution convolution_backward _cdist_forward _cdist_backward
_euclidean_dist _fft_r2c _fft_c2r _fft_c2c _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd
cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_cross linalg_inv_ex linalg_matrix_exp linalg_pinv linalg_qr
linalg_solve_triangular

native_batch_norm native_batch_norm_backward cudnn_batch_norm native_group_norm native_group_norm_backward
native_layer_norm native_layer_norm_backward _weight_norm_interface _weight_norm_interface_backward
_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
_scaled_dot_product_cudnn_attention_backward

_adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
max_pool2d_with_indices max_pool2d_with_indices_backward grid_sampler_2d grid_sampler_2d_backward upsample_bicubic2d
upsample_bicubic2d_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_nearest2d
upsample_nearest2d_backward im2col col2im pixel_shuffle pixel_unshuffle constant_pad_nd reflection_pad1d
reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward replication_pad2d replication_pad2d_backward

binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
mse_loss mse_loss_backward nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward smooth_l1_loss
smooth_l1_loss_backward _ctc_loss

cat stack repeat flip roll tril triu diag_embed select_backward slice_backward diagonal_backward embedding
embedding_dense_backward gather index index_add index_fill index_put index_select masked_select scatter scatter_add
scatter_reduce full_like new_zeros ones_like zeros zeros_like
"""
_NAMES = frozenset(_LISTED.split())


def is_listed(func: Any) -> bool:
    name = func.overloadpacket.__name__
    # Each op's in-place form counts. Overloads that only TorchScript knows have no kernel.
    named = name in _NAMES or (name.endswith("_") and name[:-1] in _NAMES)
    return func.namespace == "aten" and named and internals.has_kernel(func)
