"""Inductor's CUDA code generation and Triton's compiler, for a card that is not here. Nothing is executed.

It relies on private names of the torch and Triton versions that the Makefile pins.
"""

import ast
import copy
import ctypes
import logging
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import torch.utils._triton
from torch import Tensor

CUDA = torch.device("cuda", 0)


@dataclass(frozen=True)
class Card:
    """Under the names of `torch.cuda.get_device_properties`."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    max_threads_per_multi_processor: int
    total_memory: int
    regs_per_multiprocessor: int = 65_536
    max_threads_per_block: int = 1024
    warp_size: int = 32
    L2_cache_size: int = 4 * 2**20
    gcnArchName: str = ""


CARDS = {
    "H100": Card("H100", 9, 0, 132, 232_448, 2048, 80 * 2**30),
    "A100": Card("A100", 8, 0, 108, 166_912, 2048, 80 * 2**30),
    "4090": Card("4090", 8, 9, 128, 101_376, 1536, 24 * 2**30),
    "T4": Card("T4", 7, 5, 40, 65_536, 1024, 15 * 2**30),
}


class Kernel(NamedTuple):
    name: str
    source: str


@dataclass
class Generated:
    """What the compiler has made of the graphs so far."""

    kernels: list[Kernel] = field(default_factory=list)
    operators: int = 0
    """Its own kernels, and its calls of PyTorch's."""
    bytes: int = 0
    """What they read and write, by the compiler's own count."""


def pretend(card: Card) -> None:
    """Make this process believe in the card, for good. Call it before anything imports the compiler."""
    _install_idle_device()
    answers = {
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "is_bf16_supported": card.major >= 8,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    torch.cuda.amp.common.amp_definitely_not_available = _always(False)
    torch.backends.cuda.is_flash_attention_available = _always(True)
    torch.utils._triton.has_triton = _always(True)
    torch.utils._triton.triton_hash_with_backend = _always(card.name)
    torch.autograd.set_multithreading_enabled(False)

    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = _always(None)
    autograd_config.force_non_lazy_backward_lowering = True  # no backward pass will run and ask for it
    autograd_config.enable_autograd_cache = False
    config.fx_graph_cache = False
    config.compile_threads = 1
    logging.getLogger("torch._inductor.utils").setLevel(logging.ERROR)  # it remarks that a T4 is small
    # These would run something on the device.
    config.shape_padding = False
    config.joint_graph_constant_folding = False
    config.use_static_cuda_launcher = False


def _always(answer: Any) -> Callable:
    return lambda *_, **__: answer


def _install_idle_device() -> None:
    library = Path(torch.__file__).parent
    source = Path(__file__).with_name("no_device.cpp")
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "no_device.so"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{library}/include", f"-L{library}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", source, "-o", built, *flags], check=True)
        ctypes.CDLL(str(built)).install()


@contextmanager
def lowering() -> Iterator[Generated]:
    """Tensors are fake in this block, and `torch.compile` only notes what it generates."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering
    from torch._subclasses.fake_tensor import FakeTensorMode

    from treadle.ops.kernels import compiled_operator

    generated = Generated()

    def generate_only(graph: Any) -> Any:
        generated.kernels.extend(_kernels_in(graph.codegen()[0].value))
        traffic = [node.get_read_write_buffers_sizes() for node in graph.scheduler.nodes]
        generated.operators += sum(map(bool, traffic))
        generated.bytes += sum(traffic)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "none", __file__, []
        return SimpleNamespace(call=_always(None), __file__=__file__)

    def backend(graph: Any, inputs: list[Any]) -> Callable:
        compile_fx(copy.deepcopy(graph), inputs)
        return graph.forward  # on fake tensors, it gives what follows the right shapes

    real_compile = torch.compile

    def compile_whole(function: Callable, **options: Any) -> Callable:
        return real_compile(function, backend=backend, fullgraph=True, **options)

    torch.compiler.reset()
    compiled_operator.cache_clear()  # or an operator's kernels would go to the first case alone
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(GraphLowering, "_compile_to_module", generate_only))
        stack.enter_context(mock.patch.object(torch, "compile", compile_whole))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _fused_attention))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield generated


def _fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernel that a CUDA build would call. A CPU build knows only the unfused one, which here is an error."""
    has_flash = torch.cuda.get_device_capability()[0] >= 8 and q.dtype != torch.float32
    if has_flash and attn_mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    assert q.shape[1] == k.shape[1], "grouped heads would make SDPA store the whole attention matrix"
    if attn_mask is not None:
        attn_mask = attn_mask.to(q.dtype).expand(*q.shape[:3], k.shape[2])
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _kernels_in(module: str) -> Iterator[Kernel]:
    """A generated module defines each as `async_compile.triton(name, source)`."""
    for node in ast.walk(ast.parse(module)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "triton":
            yield Kernel(*(ast.literal_eval(argument) for argument in node.args[:2]))


def build(kernel: Kernel, card: Card) -> int:
    """Compile it to the card's machine code. Returns the bytes of shared memory that it needs."""
    import triton
    from torch._inductor.codecache import PyCodeCache
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    tuner = getattr(PyCodeCache.load(kernel.source), kernel.name)
    config = tuner.configs[0]
    meta = tuner._create_compile_meta(config)
    source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    target = GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size)
    built = triton.compile(source, target=target, options=tuner._create_compile_options(config, meta))
    return built.metadata.shared
