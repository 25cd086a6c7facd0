import jax
import jax.numpy as jnp
import numpy as np

from outside import outside, takes_everything

# No golden has a longer sequence or a larger head.
SIDE = 136

DEFAULTS = {
    **{"b": 1, "h": 1, "format": "bshd", "packing": "separate", "mask": "none", "window_align": "top_left"},
    **{"window_left": -1, "window_right": -1, "bias_type": "none", "lse_base": "e"},
    **{"dropout": 0.0, "seed": 0, "offset": 0, "scale": np.nan, "soft_cap": 0.0, "chunk": 0},
}
SCALED = ("q", "k", "v", "kv", "qkv", "o", "dout")
OPTIONAL = [
    *("sq", "skv", "lse", "bias", "keep_mask", "p_scale", "o_scale", "dtypes", "slopes", "sinks", *SCALED),
    *(f"{name}_scale_inv" for name in SCALED),
    *(f"d{name}_scale" for name in SCALED),
    *(
        f"{name}_{side}"
        for name in ("seqlens", "cu_seqlens", "offsets", "segment_ids")
        for side in ("q", "kv")
    ),
]


def parts(case, tensors, prefix=""):
    """Views of q, k and v, with the packing undone."""
    names = {"separate": ["q", "k", "v"], "kv": ["q", "kv"], "qkv": ["qkv"]}[case["packing"]]
    axis = -4 if case["format"] == "bhsd" else -3
    views = [
        np.moveaxis(tensors[prefix + name], axis, 0) if len(name) > 1 else [tensors[prefix + name]]
        for name in names
    ]
    return [view for some in views for view in some]


def tokens(case, tensor, side, n):
    """A [token, head, channel] view of one sequence."""
    if case["format"] == "thd":
        totals = case[f"cu_seqlens_{side}"]
        return tensor[case.get(f"offsets_{side}", totals)[n] :][: totals[n + 1] - totals[n]]
    view = np.einsum(f"{case['format']}->bshd", tensor)[n]
    return view[: case[f"seqlens_{side}"][n]] if f"seqlens_{side}" in case else view


def lse_of(case, lse, n, a):
    layout = case if case["format"] == "thd" else case | {"format": "bhsd"}
    return tokens(layout, lse[..., None], "q", n)[:, a]


def shift_of(case, lq, lkv):
    alignment = case["mask"] if "causal" in case["mask"] else case["window_align"]
    return lkv - lq if alignment.endswith("bottom_right") else 0


def alibi(case, n, a, lq, lkv):
    slope = case["slopes"][n % len(case["slopes"]), a] if "slopes" in case else 0.0
    return -slope * np.abs(np.subtract.outer(np.arange(lq) + shift_of(case, lq, lkv), np.arange(lkv)))


def visibility(case, n, lq, lkv):
    is_causal, shift = "causal" in case["mask"], shift_of(case, lq, lkv)
    visible = np.tri(lq, lkv, shift if is_causal else lkv, dtype=bool)
    if case["window_right"] >= 0:
        visible = np.tril(visible, shift + case["window_right"])
    if case["window_left"] >= 0:
        visible = np.triu(visible, shift - case["window_left"])
    if case["chunk"] > 0:
        visible &= np.equal.outer((np.arange(lq) + shift) // case["chunk"], np.arange(lkv) // case["chunk"])
    if "segment_ids_q" in case:
        visible &= case["segment_ids_q"][n, :lq, None] == case["segment_ids_kv"][n, :lkv]
    return visible


def dropout_factors(case, n, a, lq, lkv):
    if "keep_mask" in case:
        return case["keep_mask"][n, a, :lq, :lkv] / (1 - case["dropout"])
    i, j = np.indices((lq, lkv), dtype=np.uint64)
    words = [j // 4, i, np.full_like(j, n * case["h"] + a), np.full_like(j, case["offset"])]
    keys = [case["seed"] % 2**32, case["seed"] % 2**64 // 2**32]
    for _ in range(10):
        high0, low0 = np.divmod(words[0] * 0xD2511F53, 2**32)
        high2, low2 = np.divmod(words[2] * 0xCD9E8D57, 2**32)
        words = [high2 ^ words[1] ^ keys[0], low2, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return (np.choose((j % 4).astype(int), words) >= int(case["dropout"] * 2**32)) / (1 - case["dropout"])


def padded(*matrices):
    """All of one shape, so that JAX compiles once."""
    return [np.pad(matrix, [(0, SIDE - extent) for extent in matrix.shape]) for matrix in matrices]


def crop(matrix, like):
    return np.asarray(matrix)[: like.shape[0], : like.shape[1]]


def capped(z, cap):
    return jnp.where(cap > 0, cap * jnp.tanh(z / jnp.where(cap > 0, cap, 1)), z)


@jax.jit
def attend(q, k, v, bias, visible, m, alibi, scale, bias_scale, cap, sink):
    """The sink is one more key, which has no value."""
    s = jnp.column_stack([capped(scale * (q @ k.T), cap) + alibi + bias_scale * bias, jnp.full(SIDE, sink)])
    visible = jnp.column_stack([visible, jnp.full(SIDE, sink > -np.inf)])
    p = jax.nn.softmax(s, where=visible)[:, :-1]
    return (p * m) @ v, jax.nn.logsumexp(s, 1, keepdims=True, where=visible), p


@jax.jit
def gradients(q, k, v, bias, visible, m, alibi, scale, bias_scale, cap, sink, o, lse, dout):
    """Autodiff of an attention whose P and result are exactly those that the rounded `lse` and `o` give."""

    def weights(s, visible):
        return jnp.where(visible, jnp.exp(jnp.where(visible, s - lse[:, :1], 0)), 0)

    def result(q, k, v, bias, nudge, sink):
        p = weights(capped(scale * (q @ k.T) + nudge, cap) + alibi + bias_scale * bias, visible)
        numerator, denominator = (p * m) @ v, p.sum(1, keepdims=True) + weights(sink, sink > -np.inf)
        held = jax.lax.stop_gradient
        return (o + (numerator - held(numerator))) / (1 + (denominator - held(denominator)))

    return jax.vjp(result, q, k, v, bias, jnp.zeros_like(bias), sink)[1](dout)


def real_inputs(case):
    return {name: case[name] * case.get(f"{name}_scale_inv", 1) for name in SCALED if name in case}


def head_of(case, tensors, n, a):
    """Views of what query head `a` reads of q, k and v, or adds to their gradients."""
    views = [tokens(case, tensor, side, n) for tensor, side in zip(tensors, ("q", "kv", "kv"), strict=True)]
    return [view[:, a * view.shape[1] // case["h"]] for view in views]


def bias_of(bias, n, a, lq, lkv):
    return bias[n % bias.shape[0], a % bias.shape[1], :lq, :lkv]


def heads(case, real):
    """Each sequence and query head, with the arguments of `attend`."""
    for n, a in np.ndindex(case["b"], case["h"]):
        q, k, v = head_of(case, parts(case, real), n, a)
        shape = len(q), len(k)
        bias = bias_of(case["bias"], n, a, *shape) if "bias" in case else 0.0
        visible = visibility(case, n, *shape) & (bias != -np.inf)
        scale = float(np.float32(q.shape[1] ** -0.5)) if np.isnan(case["scale"]) else case["scale"]
        pairs = (
            np.where(visible, bias, 0),
            visible,
            dropout_factors(case, n, a, *shape),
            alibi(case, n, a, *shape),
        )
        bias_scale = scale if case["bias_type"] == "pre_scale" else 1.0
        sink = case["sinks"][a] if "sinks" in case else np.float64(-np.inf)
        yield n, a, (*padded(q, k, v, *pairs), scale, bias_scale, case["soft_cap"], sink)


def amax(values):
    return np.abs(values).max(initial=0).reshape(1)


def scaled(case, results):
    for name in [name for name in results if f"{name}_scale" in case]:
        results |= {f"{name}_amax": amax(results[name]), name: results[name] * case[f"{name}_scale"]}
    return results


def lse_unit(case):
    return np.log(2) if case["lse_base"] == "2" else 1


@outside("attention_fwd")
@takes_everything(OPTIONAL, DEFAULTS)
def attention_fwd(case):
    real = real_inputs(case)
    q, _, v = parts(case, real)
    o = np.zeros((*q.shape[:-1], v.shape[-1]))
    lse = np.zeros(q.shape[:2] if case["format"] == "thd" else (case["b"], case["h"], case["sq"]))
    peaks = []
    for n, a, arguments in heads(case, real):
        *results, p = attend(*arguments)
        for view, result in zip(
            (tokens(case, o, "q", n)[:, a], lse_of(case, lse, n, a)), results, strict=True
        ):
            view[...] = crop(result, view)
        peaks.append(amax(p))
    results = {"o": o, "lse": lse / lse_unit(case)}
    return scaled(case, results | ({"p_amax": amax(peaks)} if "p_scale" in case else {}))


@outside("attention_bwd")
@takes_everything(OPTIONAL, DEFAULTS)
def attention_bwd(case):
    real = real_inputs(case)
    results = {
        f"d{name}": np.zeros_like(case[name]) for name in (*SCALED[:5], "bias", "sinks") if name in case
    }
    peaks = []
    for n, a, arguments in heads(case, real):
        o, dout = (tokens(case, real[name], "q", n)[:, a] for name in ("o", "dout"))
        lse = lse_of(case, case["lse"], n, a) * lse_unit(case)
        *found, ds, dsink = gradients(*arguments, *padded(o, lse, dout))
        views = head_of(case, parts(case, results, "d"), n, a)
        if "bias" in case:
            views.append(bias_of(results["dbias"], n, a, len(views[0]), len(views[1])))
        for view, gradient in zip(views, found, strict=False):
            view += crop(gradient, view)
        if "sinks" in case:
            results["dsinks"][a] += dsink
        peaks.append(amax(arguments[7] * np.asarray(ds)))
    return scaled(case, results | ({"ds_amax": amax(peaks)} if "p_scale" in case else {}))
