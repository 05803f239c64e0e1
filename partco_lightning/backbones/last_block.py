"""A ViT's last block for only the tokens that a loss reads. Both shortcuts are exact.

The first norm's scale and shift are folded into the projections. The block then reads
standardised tokens, which depend on no parameter, so cached tokens need no gradient. The key's
bias moves all scores of a query alike, so the softmax drops it. Attention weights sum to 1, so the
value's bias joins the output projection's. Each layer scale is folded into the layer before it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from partco_lightning.backbones.attention import attend
from partco_lightning.runtime import product_dtype


def chunk_size(images: Tensor) -> int:
    """Images to take at once. A CPU is fastest when a layer's activations fit its cache."""
    return 8 if images.device.type == "cpu" else 256


class LastBlock:
    """One pass of `tokens`, (images, tokens, dim), through `block`, computed on request."""

    def __init__(self, block: Any, tokens: Tensor) -> None:
        self.block, self.tokens, self.heads = block, tokens, block.attn.num_heads
        qkv, norm, self.dtype = block.attn.qkv, block.norm1, product_dtype(block.attn.qkv.weight)
        query, key, value = (qkv.weight * norm.weight).chunk(3)
        query_bias, _, value_bias = F.linear(norm.bias, qkv.weight, qkv.bias).chunk(3)
        self.query_bias = query_bias * block.attn.scale
        self.query, self.key, self.value = (
            weight.to(self.dtype) for weight in (query * block.attn.scale, key, value)
        )
        out, second = block.attn.proj, block.mlp.fc2
        self.out = self._scaled(out.weight, F.linear(value_bias, out.weight, out.bias), block.ls1)
        self.second = self._scaled(second.weight, second.bias, block.ls2)
        self.chunk = chunk_size(tokens)
        # The norm computes in float32 whatever it reads, so 16-bit products need no wider copy.
        read_as = tokens.dtype if self.dtype.itemsize == 2 else self.dtype
        self.standard = [
            F.layer_norm(some.to(read_as), some.shape[-1:], eps=norm.eps).to(self.dtype)
            for some in tokens.split(self.chunk)
        ]

    def class_token(self) -> Tensor:
        """The output for token 0, (images, dim), with no per-token projection.

        With one query q per head, the scores are (W_k' q) . x and the output is W_v sum(a x).
        """
        first = torch.cat([some[:, 0] for some in self.standard])
        query = F.linear(first, self.query, self.query_bias).unflatten(1, (self.heads, -1))
        probes = torch.einsum("bhe,hed->bhd", query, self.key.unflatten(0, (self.heads, -1)))
        means = [
            (probe @ some.mT).softmax(dim=-1) @ some
            for some, probe in zip(self.standard, probes.split(self.chunk), strict=True)
        ]
        values = self.value.unflatten(0, (self.heads, -1))
        attended = torch.einsum("bhd,hed->bhe", torch.cat(means), values).flatten(1)
        return self._finish(self.tokens[:, 0].to(self.block.norm1.weight.dtype), attended)

    def chosen_tokens(self, rows: Tensor, mask: Tensor) -> Tensor:
        """The output at `tokens[rows][mask]`, (chosen, dim).

        Images go through in groups with like numbers of queries, so little padding is needed.
        """
        length, listed = mask.shape[1], rows.tolist()
        counts, order = (column.cpu() for column in mask.sum(dim=1).sort(stable=True))
        chosen_first = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        attended, places = [], []
        for group, some in zip(order.split(self.chunk), counts.split(self.chunk), strict=True):
            standard = self._standard_of([listed[at] for at in group.tolist()])
            patches = chosen_first[group, : int(some[-1])]
            starts = torch.arange(len(group), device=mask.device)[:, None] * length
            asking = standard.flatten(0, 1).index_select(0, (starts + patches).flatten())
            answers = self._attend(asking.unflatten(0, patches.shape), standard)
            attended.append(answers.flatten(0, 1))
            places.append((group.to(mask.device)[:, None] * length + patches).flatten())
        image, token = mask.nonzero(as_tuple=True)
        padded = torch.cat(places)
        found_at = padded.new_empty(mask.numel())
        found_at[padded] = torch.arange(len(padded), device=mask.device)
        wanted = torch.cat(attended).index_select(0, found_at[image * length + token])
        inputs = self.tokens.flatten(0, 1).index_select(0, rows[image] * length + token)
        pieces = zip(*(x.split(self.chunk * length) for x in (inputs, wanted)), strict=True)
        cached = inputs.dtype == torch.half
        return torch.cat([self._finish(x.to(self.dtype) if cached else x, y) for x, y in pieces])

    def _standard_of(self, rows: list[int]) -> Tensor:
        if len(self.standard) == 1:
            return self.standard[0][rows]
        return torch.stack([self.standard[row // self.chunk][row % self.chunk] for row in rows])

    def _attend(self, asking: Tensor, standard: Tensor) -> Tensor:
        query = F.linear(asking, self.query, self.query_bias)
        key, value = F.linear(standard, self.key), F.linear(standard, self.value)
        return attend(query, key, value, self.heads)

    def _finish(self, inputs: Tensor, attended: Tensor) -> Tensor:
        x = inputs + F.linear(attended, **self.out)
        second = {f"fc2.{name}": value for name, value in self.second.items()}
        return x + functional_call(self.block.mlp, second, self.block.norm2(x))

    def _scaled(self, weight: Tensor, bias: Tensor | None, layer_scale: Any) -> dict[str, Tensor]:
        gamma = getattr(layer_scale, "gamma", weight.new_ones(len(weight)))
        scaled = {"weight": weight * gamma[:, None]} | (
            {} if bias is None else {"bias": bias * gamma}
        )
        return {name: value.to(self.dtype) for name, value in scaled.items()}
