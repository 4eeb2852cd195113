"""The CPU's matrix product, through each library and in both precisions, against float64."""

import random

import pytest
import torch
from torch.testing import assert_close

from treadle.ops.cpu import compiled, product

from support.ops import draw
from support.processors import pretend

MACHINES = [
    ("amd", "native"),
    ("amd", "wide"),
    ("amd", "avx2"),
    ("amd", "none"),
    ("intel", "native"),
    ("amd-bf16", "no-amx"),
    ("amd-bf16", "none"),
    ("intel-amx", "native"),
]


@pytest.fixture(params=MACHINES, ids="-".join)
def machine(request, monkeypatch):
    pretend(monkeypatch, *request.param)
    for threshold in ("SMALL_WORK", "ONEDNN_MIN_WORK"):
        monkeypatch.setattr(product, threshold, 1)


def laid_out(x, choose):
    """The same values by rows, by columns, or within a larger matrix."""
    larger = torch.full((len(x), x.shape[1] + 3), torch.nan, dtype=x.dtype)
    larger[:, 1:-2] = x
    return choose([x, x.T.contiguous().T, larger[:, 1:-2]])


def assert_is_product(got, a, b, start=0):
    exact = a.double() @ b.double()
    # True fp32 errs by about 1e-7 of the terms' magnitudes. Operands that were rounded to bf16 would give 1e-3.
    limit = 1e-6 * (a.double().abs() @ b.double().abs() + abs(start))
    if a.dtype == torch.bfloat16:
        limit += 2**-8 * (exact.abs() + (exact + start).abs())
    assert got.shape == exact.shape
    assert ((got - (exact + start)).abs() <= limit).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_any_shape_and_layout(machine, dtype):
    choose = random.Random(0).choice
    sizes = [1, 5, 8, 17, 47, 64, 99, 270]
    for _ in range(40):
        n, k, m = choose([0, *sizes]), choose(sizes), choose(sizes)
        x, matrix, grad = (laid_out(part, choose) for part in draw((n, k), (k, m), (n, m), dtype=dtype))
        assert_is_product(product.product(x, matrix), x, matrix)
        assert_is_product(product.product(x, matrix, add_to=grad.clone()), x, matrix, start=grad.double())
        assert_is_product(product.weight_gradient(grad, x), grad.T, x)
        assert_is_product(product.weight_gradient(grad, x, add_to=torch.ones(m, k)), grad.T, x, start=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_of_several_blocks_each_way(machine, dtype):
    x, matrix = draw((530, 700), (700, 410), dtype=dtype)
    assert_is_product(product.product(x, matrix), x, matrix)
    assert_is_product(product.weight_gradient(x.T.contiguous(), matrix), x, matrix)
    assert_is_product(product.grouped_product(x, matrix[None], torch.tensor([0, 530])), x, matrix)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_groups_of_any_size(machine, dtype):
    edges = torch.tensor([0, 7, 7, 8, 300])
    x, stack, grad = draw((300, 20), (4, 33, 20), (300, 33), dtype=dtype)
    outputs = product.grouped_product(x, stack.mT, edges)
    gradients = product.grouped_weight_gradient(grad, x, edges)
    for group in range(4):
        rows = slice(edges[group], edges[group + 1])
        assert_is_product(outputs[rows], x[rows], stack[group].T)
        assert_is_product(gradients[group], grad[rows].T, x[rows])
    assert_is_product(product.stacked_product(stack, stack.mT), stack, stack.mT)


@pytest.mark.parametrize(
    ("name", "kernels", "rows", "library"),
    [
        ("amd", "native", 512, "kernel"),
        ("amd", "native", 1, "torch"),
        ("amd", "none", 512, "onednn"),
        ("amd", "none", 32, "torch"),
        ("intel", "native", 512, "torch"),
    ],
)
def test_the_library_follows_the_processor_and_the_shape(name, kernels, rows, library, monkeypatch):
    pretend(monkeypatch, name, kernels)
    assert product.choose_library(torch.float32, rows, 256 * 256) == library
    assert product.choose_library(torch.bfloat16, rows, 256 * 256) == "torch"


@pytest.mark.parametrize("flags", [compiled.BF16_FLAGS, compiled.AMX_FLAGS])
def test_the_bf16_products_compile_whatever_this_processor(flags):
    """A build that failed would only be slower, so no other test would notice."""
    assert not compiled.available() or compiled.build(*compiled.AVX512_FLAGS, "-DBF16", *flags).product


def test_this_torch_has_the_private_operator_and_one_without_it_takes_mm(monkeypatch):
    assert product.has_onednn()
    pretend(monkeypatch, "amd", "none")
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert product.choose_library(torch.float32, 512, 256 * 256) == "torch"


def test_onednn_meets_few_shapes(monkeypatch):
    pretend(monkeypatch, "amd-bf16")
    shapes = set()
    multiply = product._multiply
    monkeypatch.setattr(product, "_multiply", lambda *call: shapes.add(call[1].shape) or multiply(*call))
    for rows in range(513, 1025):
        x = torch.ones(rows, 2, dtype=torch.bfloat16)
        product.product(x, x[:2])
        product.weight_gradient(x, x)
    assert len(shapes) == 2 * 8


@pytest.mark.parametrize(("name", "dtype"), [("amd", torch.float32), ("intel-amx", torch.bfloat16)])
def test_the_kernel_gives_the_same_bits_on_any_number_of_threads(name, dtype, monkeypatch):
    pretend(monkeypatch, name)
    x, matrix = draw((301, 700), (700, 277), dtype=dtype)
    results = []
    for threads in (1, 2, 6):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(product.product(x, matrix))
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_a_machine_without_a_compiler_is_told_so(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert compiled.library.__wrapped__(torch.float32) is None
    assert "no-such-compiler" in capsys.readouterr().err
