"""Honest kernels for the ops around attention and the ends of a model."""

import numpy as np

from karat._dtypes import Array
from karat.sharpness.arithmetic import Arithmetic, Tensors


def rope(x: Tensors, math: Arithmetic) -> Tensors:
    if "cos_sin" in x:
        turns = x["cos_sin"][x["positions"]]
    else:
        frequencies = math.exp(np.arange(64, dtype=np.float32) * np.float32(-np.log(10000) / 64))
        angles = np.outer(x["positions"].astype(np.float32), frequencies)
        turns = math.function(np.hstack([np.cos(angles), np.sin(angles)]))
    (cosine, sine), (m, n) = np.split(math.step(turns)[:, None], 2, 2), np.split(x["q"], 2, 2)
    halves = [math.step(m * cosine) - math.step(n * sine), math.step(n * cosine) + math.step(m * sine)]
    return {"q_out": np.concatenate(halves, 2)}


def merge_attention(x: Tensors, math: Arithmetic) -> Tensors:
    powers = math.exp(x["lse_parts"] - x["lse_parts"].max(0, initial=-1e30))
    weights = math.step(powers * math.function(1 / np.maximum(powers.sum(0), 1)))
    return {"o": math.step(weights[..., None] * x["o_parts"]).sum(0)}


def is_label(x: Tensors) -> Array:
    matches: Array = np.arange(x["logits"].shape[1]) == x["labels"][:, None]
    return matches


def cross_entropy_fwd(x: Tensors, math: Arithmetic) -> Tensors:
    peak = x["logits"].max(1)
    lse = math.step(peak + math.function(np.log(math.exp(x["logits"] - peak[:, None]).sum(1))))
    return {"loss": (lse - (x["logits"] * is_label(x)).sum(1)) * (x["labels"] >= 0), "lse": lse}


def cross_entropy_bwd(x: Tensors, math: Arithmetic) -> Tensors:
    p = math.step(math.exp(math.step(x["logits"] - x["lse"][:, None])))
    return {"dx": math.step(p - is_label(x)) * (x["dloss"] * (x["labels"] >= 0))[:, None]}


def moe_route(x: Tensors, math: Arithmetic) -> Tensors:
    ids = np.argsort(-x["logits"], 1, kind="stable")[:, :16]
    powers = math.exp(np.take_along_axis(x["logits"], ids, 1) - x["logits"].max(1, keepdims=True))
    return {"ids": ids.astype(np.int32), "weights": powers * math.function(1 / powers.sum(1, keepdims=True))}


def moe_combine(x: Tensors, math: Arithmetic) -> Tensors:
    terms = math.step(math.step(x["weights"])[..., None] * x["y"][x["row_of"]])
    return {"out": np.where(x["row_of"][..., None] >= 0, terms, 0).sum(1)}


def filter_probs(x: Tensors, math: Arithmetic) -> Tensors:
    return {"out": x["probs"] * math.function(1 / x["probs"].sum(1, keepdims=True))}


def causal_conv1d(x: Tensors, math: Arithmetic) -> Tensors:
    padded = np.vstack([x["state"][0].T, x["x"]])
    taps = np.lib.stride_tricks.sliding_window_view(padded, x["weight"].shape[1], 0)
    sums = math.step((taps * x["weight"]).sum(2))
    return {"y": sums * math.step(math.function(1 / (1 + math.exp(-sums))))}


def recurrence_in_chunks(x: Tensors, math: Arithmetic) -> Tensors:
    """Takes 64 tokens at a time, and rounds the operands of every product, as tensor cores need."""

    def product(a: Array, b: Array) -> Array:
        return math.product(math.step(a), math.step(b).T)

    state, results = x["state"][0, 0], []
    for start in range(0, len(x["q"]), 64):
        q, k, v, g, beta = (x[name][start : start + 64, 0] for name in ("q", "k", "v", "g", "beta"))
        logs, beta = g.cumsum()[:, None], beta[:, None]
        decays = np.tril(np.exp(np.tril(logs - logs.T)))
        coupling, solver = product(beta * k, k.T) * decays, np.eye(len(k), dtype=np.float32)
        for i in range(len(k)):
            solver[i] -= coupling[i, :i] @ solver[:i]
        recalled = product(product(solver, beta * k * np.exp(logs)), state)
        written = math.step(product(solver, beta * v)) - recalled
        results.append(np.exp(logs) * product(q, state) + product(product(q, k.T) * decays, written))
        state = np.exp(logs[-1]) * state + product(k.T, written * np.exp(logs[-1] - logs))
    return {"o": np.concatenate(results)[:, None], "state_out": state[None, None]}


def linear_recurrence(x: Tensors, math: Arithmetic) -> Tensors:
    """For one sequence and one head, with `scale=1`."""
    if math.allowance:
        return recurrence_in_chunks(x, math)
    state, results = x["state"][0, 0], []
    for q, k, v, g, beta in zip(*(x[name][:, 0] for name in ("q", "k", "v", "g", "beta")), strict=True):
        state = state * math.exp(g)
        state = state + np.outer(k, beta * (v - k @ state))
        results.append(q @ state)
    return {"o": np.stack(results)[:, None], "state_out": state[None, None]}
