"""A ViT's last block for only the tokens that a loss reads. Both shortcuts are exact.

The first norm's scale and shift are folded into the projections. The block then reads
standardised tokens, which depend on no parameter, so cached tokens need no gradient. The key's
bias moves all scores of a query alike, so the softmax drops it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn


def has_shortcuts(block: Any) -> bool:
    """Whether `block` is the plain pre-norm block for which the shortcuts hold."""
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    attention = block.attn
    extras = (attention.q_norm, attention.k_norm, attention.norm, block.drop_path1)
    return (
        isinstance(block.norm1, nn.LayerNorm)
        and block.norm1.bias is not None
        and all(isinstance(extra, nn.Identity) for extra in extras)
        and getattr(attention, "gate", None) is None
        and attention.attn_drop.p == 0
    )


@dataclass
class Folded:
    """A block's query, key and value projections for standardised tokens."""

    block: Any
    query: Tensor
    key: Tensor
    value: Tensor
    query_bias: Tensor
    value_bias: Tensor

    @classmethod
    def of(cls, block: Any) -> "Folded":
        qkv, norm = block.attn.qkv, block.norm1
        query_bias, _, value_bias = F.linear(norm.bias, qkv.weight, qkv.bias).chunk(3)
        query, key, value = (qkv.weight * norm.weight).chunk(3)
        return cls(block, query, key, value, query_bias, value_bias)

    def standardise(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:], eps=self.block.norm1.eps)

    def probes(self, standard_class_token: Tensor) -> Tensor:
        """W_k^T q for each head, (images, heads, dim): its dot with a token is the score."""
        heads = self.block.attn.num_heads
        query = F.linear(standard_class_token, self.query, self.query_bias) * self.block.attn.scale
        return torch.einsum(
            "bhe,hed->bhd", query.unflatten(1, (heads, -1)), self.key.unflatten(0, (heads, -1))
        )

    def class_token(self, tokens: Tensor, chunk: int) -> Tensor:
        """The block's output for token 0 of (images, tokens, dim), with no per-token projection."""
        first = tokens[:, 0].to(self.query.dtype)
        probes = self.probes(self.standardise(first))
        means = []
        for some, probe in zip(tokens.split(chunk), probes.split(chunk), strict=True):
            standard = self.standardise(some.to(first.dtype)).to(probe.dtype)
            means.append((probe @ standard.mT).softmax(dim=-1) @ standard)
        values = self.value.unflatten(0, (self.block.attn.num_heads, -1))
        attended = torch.einsum("bhd,hed->bhe", torch.cat(means), values).flatten(1)
        return self._finish(first, attended)

    def chosen_tokens(self, tokens: Tensor, rows: Tensor, mask: Tensor, chunk: int) -> Tensor:
        """The block's output at `tokens[rows][mask]`, (chosen, dim).

        Images go through in groups with like numbers of queries, so little padding is needed.
        """
        heads, counts = self.block.attn.num_heads, mask.sum(dim=1)
        place = mask.flatten().cumsum(0).view_as(mask) - 1
        outputs, places = [], []
        for group in counts.argsort(stable=True).split(chunk):
            inputs, chosen = tokens[rows[group]].to(self.query.dtype), mask[group]
            standard = self.standardise(inputs)
            slots = torch.arange(int(counts[group[-1]]), device=mask.device) < counts[group, None]
            queries = F.linear(standard[chosen], self.query, self.query_bias)
            padded = queries.new_zeros(*slots.shape, queries.shape[1]).index_put((slots,), queries)
            standard = standard.to(queries.dtype)
            query, key, value = (
                part.unflatten(2, (heads, -1)).transpose(1, 2)
                for part in (padded, F.linear(standard, self.key), F.linear(standard, self.value))
            )
            attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
            outputs.append(self._finish(inputs[chosen], attended[slots].flatten(1)))
            places.append(place[group][chosen])
        return torch.cat(outputs).index_select(0, torch.cat(places).argsort())

    def _finish(self, inputs: Tensor, attended: Tensor) -> Tensor:
        # Attention weights sum to 1, so the value's bias can be added after the averaging.
        block = self.block
        x = inputs + block.ls1(block.attn.proj_drop(block.attn.proj(attended + self.value_bias)))
        return x + block.ls2(block.mlp(block.norm2(x)))
