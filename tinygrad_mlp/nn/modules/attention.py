"""Multi-head attention."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.nn import init
from tinygrad_mlp.nn.arguments import (
    check_fraction,
)
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.modules.linear import Linear
from tinygrad_mlp.nn.parameter import Parameter, filled

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """Attention in ``num_heads`` learnt subspaces (Vaswani et al., 2017).

    Inputs are (length, batch, features), or (batch, length, features) with ``batch_first``, or one
    sample. ``kdim`` and ``vdim`` are the features of the keys and the values, if they differ.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}.")
        check_fraction("The dropout probability", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = joined = self.kdim == self.vdim == embed_dim

        def parameter(is_used: bool, *shape: int) -> Any:
            return Parameter(filled(shape, 0, device, dtype)) if is_used else None

        self.in_proj_weight = parameter(joined, 3 * embed_dim, embed_dim)
        self.q_proj_weight = parameter(not joined, embed_dim, embed_dim)
        self.k_proj_weight = parameter(not joined, embed_dim, self.kdim)
        self.v_proj_weight = parameter(not joined, embed_dim, self.vdim)
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k = parameter(add_bias_kv, 1, 1, embed_dim)
        self.bias_v = parameter(add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        weights = self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        schemes: list[Any] = [
            (init.xavier_uniform_, weights),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ]
        for scheme, parameters in schemes:
            for parameter in parameters:
                if parameter is not None:
                    scheme(parameter)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """The output, and the attention weights or None.

        ``key_padding_mask`` is (batch, keys), and ``attn_mask`` (queries, keys) or (batch × heads,
        queries, keys). Each is True where attention is not allowed, or holds floats to add.
        """
        out_weight = self.out_proj.weight
        inputs = [as_tensor(x, out_weight.dtype) for x in (query, key, value)]
        swapped = self.batch_first and all(x.ndim == 3 for x in inputs)
        q, k, v = (x.transpose(0, 1) if swapped else x for x in inputs)
        out, weights = F.multi_head_attention_forward(
            q,
            k,
            v,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            out_weight,
            self.out_proj.bias,
            self.training,
            key_padding_mask,
            need_weights,
            attn_mask,
            not self._qkv_same_embed_dim,
            self.q_proj_weight,
            self.k_proj_weight,
            self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return out.transpose(0, 1) if swapped else out.contiguous(), weights
