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
from partco_lightning.queueing import take
from partco_lightning.runtime import by_pieces, full_precision, product_dtype


def chunk_size(images: Tensor, on_cpu: int = 8) -> int:
    """Images to take at once. A CPU is fastest when a layer's activations fit its cache."""
    return on_cpu if images.device.type == "cpu" else 256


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
        with full_precision(tokens):
            self.standard = [
                self._cast(F.layer_norm(some.to(read_as), some.shape[-1:], eps=norm.eps))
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
        """The output at `tokens[rows][mask]`, (chosen, dim). Both indices are on the CPU.

        Images go through in groups with like numbers of queries, so little padding is needed.
        """
        length, counts = mask.shape[1], mask.sum(dim=1)
        image, token = mask.nonzero(as_tuple=True)
        number = torch.arange(len(image)) - (counts.cumsum(0) - counts)[image]
        step = 4 if self.tokens.is_cpu else 32  # kernels are planned anew for each shape
        widths = (counts + step - 1) // step * step
        patches = torch.zeros(len(mask), int(widths.max()), dtype=torch.long)
        patches[image, number] = token
        attended, starts, done = [], torch.empty_like(counts), 0
        for group in counts.argsort(stable=True).split(self.chunk):
            width, places = int(widths[group[-1]]), torch.arange(len(group))
            standard = self._standard_of(rows[group])
            asked = places[:, None] * length + patches[group, :width]
            asking = take(standard.flatten(0, 1), asked.flatten()).unflatten(0, asked.shape)
            attended.append(self._attend(asking, standard).flatten(0, 1))
            starts[group], done = done + places * width, done + asked.numel()
        wanted = take(torch.cat(attended), starts[image] + number)
        inputs = take(self.tokens.flatten(0, 1), rows[image] * length + token)
        cached = inputs.dtype == torch.half
        return by_pieces(self._finish, self._cast(inputs) if cached else inputs, wanted)

    def _cast(self, x: Tensor) -> Tensor:
        """A CPU goes from one 16-bit format to the other twice as fast by way of float32."""
        return (x.float() if x.is_cpu and x.dtype == torch.half else x).to(self.dtype)

    def _standard_of(self, rows: Tensor) -> Tensor:
        if len(self.standard) == 1:
            return take(self.standard[0], rows)
        places = (divmod(row, self.chunk) for row in rows.tolist())
        return torch.stack([self.standard[piece][row] for piece, row in places])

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
        scaled = {"weight": weight * gamma[:, None]}
        if bias is not None:
            scaled["bias"] = bias * gamma
        return {name: value.to(self.dtype) for name, value in scaled.items()}
