"""Checks the tensors that capture.py saved. It needs only the karat program, not PyTorch or the model."""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# Dims and dtypes come from the files. GPT-2 stores weights as [k,n], and its heads have 64 channels.
CASES = {
    "softmax_fwd": "softmax_fwd scale=0.125 mask=causal",
    "gemm": "gemm layout=nn accumulate=true",
}


def run(command: list[str]) -> int:
    print(f"\n$ {shlex.join(command)}", flush=True)
    return subprocess.run(command, check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `karat run`.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--karat", default=str(Path(__file__).resolve().parents[2] / "build/bin/karat"))
    arguments, run_options = parser.parse_known_args()
    if shutil.which(arguments.karat) is None:
        parser.error(f"there is no program {arguments.karat}; build it, or name it with --karat")
    statuses = []
    for op, case in CASES.items():
        files = sorted(map(str, arguments.folder.glob(f"{op}.*.safetensors")))
        if not files:
            parser.error(f"{arguments.folder} has no {op} tensors; run capture.py first")
        for file in files:
            # PyTorch's results first, then karat's kernels on the same inputs.
            statuses.append(run([arguments.karat, "compare", case, "--inputs", file, "--outputs", file]))
            statuses.append(run([arguments.karat, "run", case, "--inputs", file, *run_options]))
    print(f"\n{statuses.count(0)} of {len(statuses)} checks passed")
    return next((status for status in statuses if status != 0), 0)


if __name__ == "__main__":
    sys.exit(main())
