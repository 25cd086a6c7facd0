"""DeepGEMM's entry points for Hopper on the CPU, which insist on the layouts that its kernels take."""

import torch

__version__ = "mock"


def set_ignore_compile_dims(ignores):
    torch.backends.mkldnn.enabled = False


def get_num_sms():
    return 132


def for_tma(*tensors):
    for tensor in tensors:
        pitches = [stride * tensor.element_size() for stride in tensor.stride() if stride != 1]
        assert 1 in tensor.stride()[-2:] and all(size % 16 == 0 for size in [tensor.data_ptr(), *pitches])


def scaled(operand, block_rows):
    codes, scales = operand
    assert codes.dtype == torch.float8_e4m3fn and codes.stride(-1) == 1
    assert scales.shape[-2:] == (-(-codes.shape[-2] // block_rows), -(-codes.shape[-1] // 128))
    assert scales.is_contiguous() if block_rows == 128 else scales.stride(-2) == 1
    for_tma(codes)
    spread = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]


def multiply(a, b, d, c=None):
    product = (a.float() @ b.float().mT).to(d.dtype)
    d.copy_(product if c is None else product + c)


def bf16_gemm_nt(a, b, d, c):
    for_tma(a, b, d)
    multiply(a, b, d, c)


def bf16_gemm_nn(a, b, d, c):
    bf16_gemm_nt(a, b.T, d, c)


def bf16_gemm_tn(a, b, d, c):
    bf16_gemm_nt(a.T, b.T, d, c)


def bf16_gemm_tt(a, b, d, c):
    bf16_gemm_nt(a.T, b, d, c)


def fp8_gemm_nt(a, b, d, c, recipe):
    assert (recipe, d.dtype, c is None) in [
        ((1, 128, 128), torch.bfloat16, True),
        ((1, 1, 128), torch.float32, False),
    ]
    for_tma(d)
    multiply(scaled(a, 1), scaled(b, recipe[1]), d, c)


def m_grouped_bf16_gemm_nt_contiguous(a, b, d, grouped_layout, use_psum_layout):
    for start in range(0, len(a), 128):
        group = (grouped_layout <= start).sum() if use_psum_layout else grouped_layout[start]
        multiply(a[start : start + 128], b[group.clamp(0, len(b) - 1)], d[start : start + 128])


def m_grouped_fp8_gemm_nt_contiguous(a, b, d, **groups):
    m_grouped_bf16_gemm_nt_contiguous(scaled(a, 1), scaled(b, 128), d, **groups)


def m_grouped_bf16_gemm_nt_masked(a, b, d, masked_m, expected_m):
    assert expected_m > 0
    for group, rows in enumerate(masked_m):
        multiply(a[group, :rows], b[group], d[group, :rows])


def m_grouped_fp8_gemm_nt_masked(a, b, d, **masks):
    m_grouped_bf16_gemm_nt_masked(scaled(a, 1), scaled(b, 128), d, **masks)


def k_grouped_bf16_gemm_tn_contiguous(a, b, d, sizes, sizes_on_device, c):
    assert sizes == sizes_on_device.tolist() and all(size % 128 == 0 for size in sizes)
    for group, (left, right) in enumerate(zip(a.split(sizes), b.split(sizes), strict=True)):
        multiply(left.T, right.T, d[group], c[group])


def k_grouped_fp8_gemm_nt_contiguous(a, b, d, sizes, sizes_on_device, c):
    def terms_first(operand, rows):
        groups = operand[0].view(torch.uint8).split([rows * size for size in sizes])
        codes = torch.cat([group.view(rows, len(group) // rows) for group in groups], 1)
        return scaled((codes.view(operand[0].dtype), operand[1]), 1).T

    left, right = terms_first(a, d.shape[1]), terms_first(b, d.shape[2])
    k_grouped_bf16_gemm_tn_contiguous(left, right, d, sizes, sizes_on_device, c)


def einsum(subscripts, a, b, d):
    d.copy_(torch.einsum(subscripts, a.float(), b.float()))


def fp8_einsum(subscripts, a, b, d):
    by_head = scaled([each.transpose(0, 1) for each in a], 1)
    einsum(subscripts, by_head.transpose(0, 1), scaled(b, 128), d)


def tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits):
    for split, terms in enumerate(torch.arange(a.shape[1]).view(-1, 64).tensor_split(num_splits)):
        multiply(a[:, terms.flatten()], b[:, terms.flatten()], d[split])
        sqr_sum[split] = a[:, terms.flatten()].float().square().sum(1)


def logits_of(q, weights, keys, scales):
    return weights @ (q.float() @ keys.float().T).relu() * scales


def fp8_mqa_logits(q, kv, weights, starts, ends, cleans, max_seqlen_k):
    logits = torch.full((len(q), max_seqlen_k or len(kv[0])), -torch.inf if cleans else 1.0)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        assert 0 <= start <= end <= len(kv[0]) and not (cleans and max_seqlen_k)
        columns = slice(end - start) if max_seqlen_k else slice(start, end)
        logits[row, columns] = logits_of(q[row], weights[row], kv[0][start:end], kv[1][start:end])
    return logits


def get_paged_mqa_logits_metadata(lengths, page_size, sms):
    assert lengths.dim() == 2 and lengths.dtype == torch.int32 and lengths.is_contiguous()
    return lengths[:, -1]


def fp8_paged_mqa_logits(q, pages, weights, lengths, tables, longest, max_len):
    batch, next_n, _, head_dim = q.shape
    assert pages.shape[1:] == (64, 1, head_dim + 4)
    logits = torch.ones(batch * next_n, max_len)
    for b, length in enumerate(longest.tolist()):
        keys, scales = pages[tables[b, : -(-length // 64)]].flatten(1).split([64 * head_dim, 64 * 4], 1)
        keys, scales = keys.reshape(-1, head_dim).view(q.dtype), scales.flatten().view(torch.float32)
        for row in range(b * next_n, (b + 1) * next_n):
            logits[row, :length] = logits_of(q[b, row % next_n], weights[row], keys[:length], scales[:length])
    return logits
