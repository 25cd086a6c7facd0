import flashinfer
from torch import Tensor

from karat._kernel import Steps
from karat.flashinfer_backend.attention import require_hopper_for, totals, workspace
from karat.flashinfer_backend.declare import HALVES, kernel


def declare_segments(backend: str) -> None:
    # CUTLASS loads 16 bytes at a time.
    @kernel("grouped_gemm", backend, f"{HALVES} grouping=ragged layout=nn,nt n%8=0 k%8=0", "flush_subnormals")
    def segments(a: Tensor, b: Tensor, group_sizes: Tensor, d: Tensor, g: int, layout: str) -> Steps:
        require_hopper_for(backend, a)
        wrapper = flashinfer.SegmentGEMMWrapper(workspace(a.device), backend)
        starts = totals(group_sizes).long()
        out = d.zero_() if backend == "sm80" else d  # sm80 adds to what it finds there
        yield lambda: wrapper.run(a, b, g, layout == "nt", out=out, seg_indptr=starts)


declare_segments("sm90")
declare_segments("sm80")
