from outside import outside
from outside.activation import exact_cast, gradient, with_statistics


@outside("transpose")
def transpose(stored):
    return {"y": stored["x"].T.copy()}


@outside("cast_transpose")
def cast_transpose(
    dtypes,
    dy=None,
    x=None,
    fusion="none",
    kind="",
    relu_nan="zero",
    scale=None,
    amax_in=0.0,
    amax_nan="ignore",
    saturate=True,
):
    is_exact = fusion in ("none", "dbias")
    if is_exact:
        r = x if fusion == "none" else dy
    else:
        r = gradient(dy, x, kind or ("geglu" if fusion == "dgated" else "gelu"), relu_nan)
    results = with_statistics("y", r, scale, amax_in, amax_nan)
    if is_exact:
        results["y"] = exact_cast(r, scale, dtypes["y"], saturate)
    results["y_t"] = results["y"].T.copy()
    if "dbias" in dtypes:
        results["dbias"] = r.sum(axis=0)
    return results
