// One line per op: its name and its argument struct.
KARAT_OP(add, AddArgs)
KARAT_OP(quantize, QuantizeArgs)
KARAT_OP(dequantize, DequantizeArgs)

KARAT_OP(block_quantize, BlockQuantizeArgs)
KARAT_OP(block_dequantize, BlockDequantizeArgs)
KARAT_OP(scale_layout, ScaleLayoutArgs)

KARAT_OP(softmax_fwd, SoftmaxFwdArgs)

KARAT_OP(gemm, GemmArgs)

KARAT_OP(getrf, GetrfArgs)
KARAT_OP(geqrf, GeqrfArgs)
