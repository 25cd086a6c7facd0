"""Deep cases whose inputs hold one or two values, so that a kernel's roundings agree and do not cancel."""

import tempfile

import h5py
import numpy as np
from package import karat

from karat._session import run_program
from karat.sharpness.arithmetic import rounded

PATTERNS = {
    "constant": [0.3],
    "two positive values": [0.3, 1.1],
    "two signs": [-0.7, 0.7],
    "mostly zero": [0, 0, 0, 1.3],
}

ATTENTION = "h=2 hk=1 sq=64 skv=2048 d=64"
PAGES = "pages=128 page_size=16 max_pages=128 lengths.values=full"
PER_TENSOR = "a_block_m=0 a_block_k=0 b_block_n=0 b_block_k=0"
NORMS = "layernorm", "rmsnorm"
ROWS, COLUMNS = "rows=8 cols=4096", "rows=4096 cols=16"
FLOATS, HALVES = ("f32", "f16", "bf16"), ("f16", "bf16")
# A case without its dtype, the inputs that take the pattern, and the dtypes.
CASES = [
    ("gemm m=32 n=32 k=4096", "a b", FLOATS),
    ("einsum g=2 m=16 n=32 k=2048", "a b", ["bf16"]),
    ("scaled_gemm m=32 n=128 k=4096", "a b a_scale b_scale", ["e4m3"]),
    (f"scaled_gemm m=32 n=32 k=4096 {PER_TENSOR} out_dtype=f32", "a b", ["e4m3"]),
    ("hc_prenorm_gemm m=16 n=24 k=4096", "a b", ["bf16"]),
    ("mqa_logits m=8 n=256 heads=64 head_dim=128 k_end.values=full", "q kv weights", ["e4m3"]),
    (f"attention_fwd {ATTENTION}", "q k v", FLOATS),
    (f"attention_fwd {ATTENTION}", "v", HALVES),
    (f"attention_bwd {ATTENTION}", "q k v dout", FLOATS),
    ("attention_bwd sq=2048 skv=64 d=64", "q k v dout", HALVES),
    (
        f"paged_attention batch=1 heads=4 kv_heads=1 head_dim=64 scale=0.125 {PAGES}",
        "q k_pages v_pages",
        ["bf16"],
    ),
    (f"softmax_fwd {ROWS}", "x", FLOATS),
    (f"softmax_bwd {ROWS}", "dy", FLOATS),
    *((f"{norm}_fwd {ROWS}", "x gamma", FLOATS) for norm in NORMS),
    *((f"{norm}_bwd {shape}", "x dy gamma", ["f32", "bf16"]) for norm in NORMS for shape in (ROWS, COLUMNS)),
    (f"cast_transpose {COLUMNS} fusion=dbias", "dy", ["f32"]),
]
SAVED = {
    "attention": ("q k v", "o lse"),
    "layernorm": ("x gamma", "mu rsigma"),
    "rmsnorm": ("x gamma", "rsigma"),
}


def with_saved_results(case, inputs, dtype):
    """A backward's inputs, with the forward's results for them."""
    family = case.split("_bwd")[0]
    if family not in SAVED:
        return inputs
    taken, saved = (names.split() for names in SAVED[family])
    forward_inputs = {name: inputs[name] for name in taken}
    if family == "layernorm":
        forward_inputs["beta"] = np.zeros_like(inputs["gamma"])
    results = karat.reference(case.replace("_bwd", "_fwd"), **forward_inputs)
    return inputs | {name: rounded(results[name], dtype if name == "o" else "f32") for name in saved}


def few_valued_cases(patterns=PATTERNS, seed=0):
    """Case lines with all their inputs, widened to f32."""
    random = np.random.default_rng(seed)
    for words, names, dtypes in CASES:
        for dtype in dtypes:
            case = words if dtype == "e4m3" or words.startswith("hc_") else f"{words} dtype={dtype}"
            generated = {name: x for name, x in karat.reference(case).items() if x.dtype != np.float64}
            for pattern in patterns:
                inputs = dict(generated)
                for name in names.split():
                    values = random.choice(PATTERNS[pattern], inputs[name].shape)
                    is_scale = name.endswith("scale")
                    inputs[name] = rounded(
                        abs(values) + 0.1 if is_scale else values, "f32" if is_scale else dtype
                    )
                yield case, with_saved_results(case, inputs, dtype)


def store(case, inputs, file):
    """As a golden file, in which `karat verify` checks many cases with one start of PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", **inputs)
        arguments = ["golden", "add", case, f"--inputs={folder}/inputs.npz", f"--dir={folder}"]
        run_program(arguments).raise_unless_ran()
        with h5py.File(f"{folder}/{case.split()[0]}.h5") as goldens, h5py.File(file, "w") as only_this:
            only_this.attrs.update({**goldens.attrs, "case_count": 1})
            goldens.copy(max(goldens), only_this, "0000")
