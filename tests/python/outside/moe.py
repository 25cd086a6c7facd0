import numpy as np
from scipy.special import expit, softmax

from outside import outside

SCORES = {
    "softmax": lambda x: softmax(x, 1),
    "sigmoid": expit,
    "sqrt_softplus": lambda x: np.sqrt(np.logaddexp(0, x)),
}


@outside("moe_route", written_tolerance=1e-12)
def moe_route(
    logits, bias=0.0, k=1, scoring="softmax", groups=1, groups_kept=None, group_top=None, renormalize=False,
    epsilon=0.0, factor=1.0,
):  # fmt: skip
    scores = SCORES[scoring](logits)
    grouped = (scores + bias).reshape(len(logits), groups, logits.shape[1] // groups)
    group_top = group_top or (2 if np.ndim(bias) > 0 else 1)
    group_ranks = np.argsort(-np.sort(grouped)[..., -group_top:].sum(2), kind="stable").argsort()
    biased = np.where(group_ranks[..., None] < (groups_kept or groups), grouped, -np.inf).reshape(
        logits.shape
    )
    ids = np.argsort(-biased, kind="stable")[:, :k]
    weights = np.take_along_axis(scores, ids, 1)
    return {
        "ids": ids,
        "weights": factor * weights / (weights.sum(1, keepdims=True) + epsilon if renormalize else 1),
    }


@outside("moe_permute", written_tolerance=0)
def moe_permute(ids, stored, e, align=1):
    groups = [np.flatnonzero(ids == expert) for expert in range(e)]
    groups = [np.pad(each, (0, -len(each) % align), constant_values=ids.size) for each in groups]
    sizes, rows = np.array([len(each) for each in groups]), ids.size + e * (align - 1)
    order = np.pad(np.concatenate(groups), (0, rows - sizes.sum()), constant_values=ids.size)
    row_of = np.full(ids.size + 1, -1)
    row_of[order] = np.arange(rows)
    results = {
        "order": order,
        "offsets": np.cumsum([0, *sizes]),
        "block_expert": np.resize(np.repeat(np.arange(e), sizes // align), -(-rows // align)),
        "row_of": row_of[:-1].reshape(ids.shape),
    }
    return results | ({"y": stored["x"].take(order // ids.shape[1], 0, mode="clip")} if "x" in stored else {})


@outside("moe_combine")
def moe_combine(y, row_of, weights, factor=1.0):
    return {"out": factor * np.sum(weights[..., None] * y[row_of], 1, where=row_of[..., None] >= 0)}
