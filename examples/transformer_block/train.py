"""Trains one transformer block built from the golden ops, beside the same block in plain PyTorch.

The first step also checks every op, forward and backward, on the tensors that flow through it.
"""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from karat.torch import checking, ops

Weights = dict[str, Tensor]
Block = Callable[[Tensor, Weights], Tensor]

HEAD_SIZE = 64
EPSILON = 1e-6
LARGEST_GAP = 0.02  # between the two losses, relative; bf16 rounds each of them differently


def golden_block(x: Tensor, w: Weights) -> Tensor:
    normed, _ = ops.rmsnorm_fwd(x, w["attention_gain"], epsilon=EPSILON)
    qkv = ops.gemm(normed, w["qkv"]).unflatten(-1, (3, -1, HEAD_SIZE))
    heads, _ = ops.attention_fwd(qkv=qkv, mask="causal")
    x = ops.gemm(heads.flatten(-2), w["out"], c=x)

    normed, _ = ops.rmsnorm_fwd(x, w["mlp_gain"], epsilon=EPSILON)
    (hidden,) = ops.activation_fwd(ops.gemm(normed, w["up"]), kind="swiglu")
    return ops.gemm(hidden, w["down"], c=x)


def plain_block(x: Tensor, w: Weights) -> Tensor:
    normed = functional.rms_norm(x, x.shape[-1:], w["attention_gain"], EPSILON)
    q, k, v = (normed @ w["qkv"].T).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + heads.transpose(1, 2).flatten(-2) @ w["out"].T

    normed = functional.rms_norm(x, x.shape[-1:], w["mlp_gain"], EPSILON)
    activated, linear = (normed @ w["up"].T).chunk(2, dim=-1)
    return x + (functional.silu(activated) * linear) @ w["down"].T


class Trainer:
    """Keeps f32 weights and computes in bf16. The task is to recall each sequence's running mean."""

    def __init__(self, block: Block, width: int, device: str) -> None:
        random = torch.Generator().manual_seed(0)
        shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 2)}
        weights = {
            name: torch.randn(rows * width, cols * width, generator=random) / (cols * width) ** 0.5
            for name, (rows, cols) in shapes.items()
        }
        weights |= {name: torch.ones(width) for name in ("attention_gain", "mlp_gain")}
        self.block = block
        self.weights = {name: each.to(device).requires_grad_() for name, each in weights.items()}

    def step(self, x: Tensor) -> float:
        y = self.block(x.bfloat16(), {name: each.bfloat16() for name, each in self.weights.items()})
        running_mean = x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
        loss = (y.float() - x - running_mean).square().sum(-1).mean()
        gradients = torch.autograd.grad(loss, list(self.weights.values()))
        with torch.no_grad():
            for weight, gradient in zip(self.weights.values(), gradients, strict=True):
                weight -= 0.05 * gradient
        return float(loss.detach())


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    defaults = {"cuda": (30, 4, 256, 256), "cpu": (4, 2, 16, 64)}[device]  # the emulator is slow
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in zip(("steps", "batch", "length", "width"), defaults, strict=True):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    size = parser.parse_args()
    if size.width % HEAD_SIZE != 0 or min(vars(size).values()) < 1:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_SIZE}")

    golden, plain = (Trainer(block, size.width, device) for block in (golden_block, plain_block))
    random = torch.Generator().manual_seed(1)
    batches = (
        torch.randn(size.batch, size.length, size.width, generator=random).to(device)
        for _ in range(size.steps)
    )
    largest_gap = 0.0
    for step, x in enumerate(batches):
        if step == 0:
            with checking() as watch:
                ours = golden.step(x)
            for each in watch.checked:
                print(f"PASS  {each.kernel:<12} {each.case.rpartition(' values=')[0]}")
        else:
            ours = golden.step(x)
        theirs = plain.step(x)
        gap = abs(ours / theirs - 1)
        print(f"step {step:<3} golden {ours:9.4f}   PyTorch {theirs:9.4f}")
        if not gap <= LARGEST_GAP:
            print(f"the losses differ by {gap:.2%}")
            return 1
        largest_gap = max(largest_gap, gap)
    print(f"the losses differ by at most {largest_gap:.2%}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
