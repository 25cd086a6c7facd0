"""Every op through karat.torch or karat.jax, as KARAT_ARRAYS says, for `karat verify --backend`."""

import importlib
import os

import karat
from karat._binding import Argument, bind, declarations
from karat._dtypes import dtype_name

ARRAYS = os.environ.get("KARAT_ARRAYS", "torch")
framework = importlib.import_module(ARRAYS)
bindings = importlib.import_module(f"karat.{ARRAYS}")
ops = framework.ops.karat if ARRAYS == "torch" else bindings


def declare(op):
    def kernel(**given):
        tensors = {name: given.pop(name) for name in op.inputs if name in given}
        arguments = [Argument(name, dtype_name(each), each.shape) for name, each in tensors.items()]
        names = [output.name for output in bind(op.line(given), arguments).outputs]
        if ARRAYS == "torch" and not tensors and framework.cuda.is_available():
            given["device"] = "cuda"
        results = getattr(ops, op.title)(**tensors, **given)
        if op.is_in_place and ARRAYS == "torch":
            updated = {f"{name}_out": tensors[name] for name in op.updated if name in tensors}
            return updated | ({} if results is None else {names[0]: results})
        return dict(zip(names, results, strict=True)) if op.gives_list(given) else results

    def allow(**params):
        return karat.plan(op.line(params)).allow

    where = "empty=true strides=any align=1" if ARRAYS == "torch" else "empty=true"
    if "head_mid" in op.params:  # a new output has no earlier contents for its gaps to keep
        where += " head_mid=0"
    options = {"name": ARRAYS + "_" * op.is_in_place, "overwrites": op.updated if op.is_in_place else ""}
    where += " options=all"
    karat.kernel(op.name, where=where, allow=allow, arrays=ARRAYS, vary_all=True, **options)(kernel)


for each in declarations().values():
    for variant in each.variants:
        declare(variant)
