"""Runs distilgpt2 on a paragraph and saves what goes into and comes out of a softmax and a product."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
LAYER = 2
TEXT = (
    "The ferry left the harbour an hour late, because fog had settled over the estuary during the night and "
    "the pilot refused to move until he could see the second buoy. Most of the passengers stayed below, "
    "drinking coffee and reading yesterday's newspapers. A surveyor named Ines stood at the rail with a "
    "notebook, counting the seconds between each blast of the horn and its echo from the cliffs. By her "
    "reckoning they were 1,200 metres from the shore, then 900, then 650. She walked up to the bridge, "
    "knocked twice, and asked the captain whether he would like to see her figures."
)


def capture(dtype: torch.dtype, projection: str) -> dict[str, dict[str, torch.Tensor]]:
    """The tensors of each op, under karat's names. `y` and `d` are the model's own results."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="eager")
    block = model.transformer.h[LAYER]
    linear = block.get_submodule(projection)
    seen: dict[str, torch.Tensor] = {}
    block.attn.c_attn.register_forward_hook(lambda _, inputs, output: seen.update(qkv=output))
    linear.register_forward_hook(lambda _, inputs, output: seen.update(a=inputs[0], d=output))
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    probabilities = model(**tokens, output_attentions=True).attentions[LAYER]

    q, k, _ = seen["qkv"].unflatten(-1, (3, model.config.n_head, -1)).permute(2, 0, 3, 1, 4)
    bias = linear.bias.expand_as(seen["d"])
    return {
        "softmax_fwd": {"x": q @ k.mT, "y": probabilities},
        "gemm": {"a": seen["a"], "b": linear.weight, "c": bias, "d": seen["d"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for name, dtype, projection in [
        ("f32", torch.float32, "attn.c_proj"),
        ("bf16", torch.bfloat16, "mlp.c_proj"),
    ]:
        for op, tensors in capture(dtype, projection).items():
            path = folder / f"{op}.{name}.safetensors"
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
            print(f"wrote {path}")


if __name__ == "__main__":
    main()
