"""Runs a Python command on a CPU build of torch as if the machine had NVIDIA GPUs.

    python simulated_gpu.py [--gpus 2] [--capability 7.5] [--report FILE] -m gn_plugins train ...
    python simulated_gpu.py --self-test

Everything is computed on the CPU. Memory that was sent to "cuda" is marked, and tensors in it
report a CUDA device and obey CUDA's rules. Threads and child processes are simulated too.

Modelled: operands on different devices; numpy() on a GPU tensor; a generator of the wrong device;
CUDA in a forked worker; a few ops that CUDA lacks; the layouts that fused optimizers need; pinning;
CUDA autocast's op lists; GradScaler; DDP, with Gloo standing in for NCCL and refusing CPU tensors;
with --tf32, the rounding of forward convolutions. --report appends a JSON line with the places
where the host would wait, the places that pickle a GPU tensor, and the peak of the tensors that
Python has seen.

Not modelled: speed, streams and races, running out of memory, cuDNN, CUDA's own kernels and their
limits, CUDA graphs, torch.compile, torch.utils.checkpoint, and device errors inside C++ or
TorchScript. If Triton imports, gn_plugins' kernels are planned and guarded as usual, but
ops/masked.py computes in their place.
"""

import argparse
import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

_VARIABLE = "SIMULATED_GPU"


def _names(text):
    return frozenset(text.split())


# From ATen/autocast_mode.h and torchvision's autocast kernels, by their names in Python.
_TO_HALF = _names("""
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu addmm
    addmv addr matmul __matmul__ einsum mm mv linear addbmm baddbmm bmm scaled_dot_product_attention
""")
_TO_FLOAT = _names("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal __rtruediv__ __rdiv__ rsqrt sinh
    tan pow __pow__ __rpow__ square softplus layer_norm group_norm cosine_similarity nll_loss
    cross_entropy kl_div l1_loss smooth_l1_loss huber_loss mse_loss binary_cross_entropy_with_logits
    dist cdist logsumexp interpolate prod softmax log_softmax cumprod cumsum linalg_vector_norm sum
    norm nms roi_align
""")
_TO_WIDEST = _names(
    "addcdiv addcmul atan2 bilinear cross dot grid_sample index_put tensordot scatter_add"
)

_FACTORIES = _names("tensor arange linspace full zeros ones empty eye rand randn randint randperm")
_RANDOM = _names(
    "rand randn randint randperm normal_ uniform_ bernoulli_ bernoulli multinomial random_"
)
_ANY_DEVICES = _names(
    "view_as expand_as reshape_as new_tensor is_set_to _has_compatible_shallow_copy_type"
)
_UNTOUCHED = _names(
    "device _parse_to __set__ __delete__ __repr__ __hash__ __len__ size dim numel stride"
)
_INDEXING = _names("__getitem__ __setitem__ index_put index_put_")
_NO_CPU_SCALARS = _names("cat stack index_select gather")
_WAITING = _names("""
    item tolist __bool__ __int__ __float__ __index__ __format__ nonzero unique masked_select equal
    allclose bincount nms linalg_cholesky linalg_eigvalsh
""")
_CPU_ONLY = _names("histogram histogramdd")
_NO_INTEGERS = _names("matmul __matmul__ mm bmm addmm mv dot conv2d")

settings = SimpleNamespace()
_state = SimpleNamespace(forked=False, backward_on=None, sync_mode=0, live=0, peak=0, generators=[])
_thread = threading.local()
_waits, _pickles, _kernel_variants = Counter(), Counter(), Counter()


class _Allocation:
    """Hangs on a storage, and so follows its views."""

    def __init__(self, index, size):
        self.index, self.size = index, size
        _state.live += size
        _state.peak = max(_state.peak, _state.live)

    def __del__(self, state=_state):
        state.live -= self.size


def _gpu_of(tensor):
    """The GPU's index, or None."""
    try:
        allocation = tensor.untyped_storage().__dict__.get("allocation")
    except (RuntimeError, NotImplementedError):  # Sparse and wrapper tensors have no storage.
        return None
    return allocation and allocation.index


def _tensors(values):
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            if isinstance(value, Tensor | list | tuple):
                yield from _tensors(value)


def _place(values, index):
    if index is not None:
        with torch._C.DisableTorchFunction():
            for tensor in _tensors(values):
                if tensor.is_cpu and _gpu_of(tensor) is None:
                    storage = tensor.untyped_storage()
                    storage.allocation = _Allocation(index, storage.nbytes())
    return values


def _current():
    return getattr(_thread, "device", 0)


def _index_of(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    if _state.forked:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if (device.index or 0) >= settings.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _current() if device.index is None else device.index


def _name_of(index):
    return "cpu" if index is None else f"cuda:{index}"


def _note(counter, what):
    """Counts ``what`` at the nearest line outside torch and this file."""
    if counter is _waits and _state.sync_mode in ("error", 2):
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    counter[f"{'/'.join(Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno} {what}"] += 1


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.gpu = _index_of(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return torch.device(_name_of(self.gpu))


def _attribute(func, tensor):
    name = getattr(func.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and (index := _gpu_of(tensor)) is not None:
        return torch.device("cuda", index) if name == "device" else name == "is_cuda"
    return _place(func(tensor), _gpu_of(tensor)) if name == "grad" else func(tensor)


def _move(name, tensor, args, kwargs):
    source, kwargs = _gpu_of(tensor), dict(kwargs)
    copy = kwargs.pop("copy", False)
    if name in ("cpu", "cuda"):
        device = kwargs.pop("device", args[0] if args else None)
        args = (name if device is None else device,)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    target = source if device is None else _index_of(device)
    if args and isinstance(args[0], Tensor):
        target = _gpu_of(args[0])
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    if (source is None) != (target is None) and not non_blocking:
        _note(_waits, "download" if target is None else "upload")
    options = {"copy": copy or source != target} | (
        {} if layout is None else {"memory_format": layout}
    )
    return _place(tensor.to(dtype or tensor.dtype, **options), target)


def _pin(tensor):
    if _gpu_of(tensor) is not None:
        raise RuntimeError("cannot pin 'torch.cuda.Tensor' only dense CPU tensors can be pinned")
    _index_of("cuda")
    if "pinned" in tensor.untyped_storage().__dict__:
        return tensor
    # As in torch, the strides are kept, so an expanded tensor fails.
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    pinned.copy_(tensor)
    pinned.untyped_storage().pinned = True
    return pinned


def _mixed(name, first, second):
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{_name_of(first)} and {_name_of(second)}! (in {name})"
    )


def _check_indexing(name, tensor, indices, value=None, *_):
    own, indices = _gpu_of(tensor), [*_tensors(indices)]
    for index in indices:
        gpu, mask = _gpu_of(index), index.dtype == torch.bool
        if gpu not in (None, own) and (index.dim() or mask):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({_name_of(own)})"
            )
        if gpu is None and own is not None and index.dim():
            _note(_waits, "upload of indices")
        elif gpu is not None and (not index.dim() or (mask and name == "__getitem__")):
            _note(_waits, "indexing")
    if (
        isinstance(value, Tensor)
        and value.dim()
        and _gpu_of(value) != own
        and any(i.dim() for i in indices)
    ):
        raise _mixed(name, own, _gpu_of(value))
    return own


def _check_operands(name, operands, gpus, writes):
    gpu = next(index for index in gpus if index is not None)
    for place, (tensor, index) in enumerate(zip(operands, gpus, strict=True)):
        scalar = (
            index is None
            and not tensor.dim()
            and name not in _NO_CPU_SCALARS
            and (place or not writes)
        )
        if index != gpu and not scalar:
            raise _mixed(name, gpu, index)
    if name in _CPU_ONLY or (name in _NO_INTEGERS and not operands[0].is_floating_point()):
        raise NotImplementedError(f"{name} is not implemented on CUDA for {operands[0].dtype}")
    return gpu


def _check_fused_optimizer(args):
    def layout(tensor):
        return tensor.dtype, [
            (n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1
        ]

    for parameter, *others in zip(*(tensors for tensors in args[:4] if tensors), strict=True):
        if any(layout(other) != layout(parameter) for other in others):
            raise RuntimeError(
                "params, grads and optimizer state must have same dtype, device, and layout"
            )


def _cast(value, dtype):
    if isinstance(value, Tensor) and value.dtype in (torch.float32, torch.bfloat16, torch.float16):
        return _place(value.to(dtype), _gpu_of(value))
    return value


def _autocast(name, func, args, kwargs):
    if name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy is unsafe to autocast.")
    if "out" in kwargs and kwargs["out"] is not None:
        return func(*args, **kwargs)
    if (
        name in _TO_HALF
    ):  # Computed in fp32 between the roundings, since most CPUs are slow in half precision.
        half = torch.get_autocast_dtype("cuda")
        rounded = [_cast(_cast(value, half), torch.float32) for value in args]
        return _cast(func(*rounded, **kwargs), half)
    widest = name in _TO_WIDEST and any(tensor.dtype == torch.float32 for tensor in _tensors(args))
    if widest or (name in _TO_FLOAT and kwargs.get("dtype") is None):
        result = func(*(_cast(value, torch.float32) for value in args), **kwargs)
        return result.to(args[0].dtype) if name == "roi_align" else result
    return func(*args, **kwargs)


def _tf32(tensor):
    return (tensor.detach().view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)


def _run_on_gpu(name, func, args, kwargs):
    if name in _WAITING or (name == "where" and len(args) == 1):
        _note(_waits, name)
    if name in ("_fused_sgd_", "_fused_adam_", "_fused_adamw_"):
        _check_fused_optimizer(args)
    if name == "group_norm":  # CUDA's kernel has no channels_last.
        args = (args[0].contiguous(), *args[1:])
    if torch.is_autocast_enabled("cuda"):
        return _autocast(name, func, args, kwargs)
    result = func(*args, **kwargs)
    rounds = (
        settings.tf32
        and torch.backends.cudnn.allow_tf32
        and name in _TO_HALF
        and name.startswith("conv")
    )
    if rounds and result.dtype == torch.float32:
        with torch.no_grad():  # The graph stays that of an ordinary convolution.
            result.data.copy_(func(_tf32(args[0]), _tf32(args[1]), *args[2:], **kwargs))
    return result


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name == "__get__":
            return _attribute(func, args[0])
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return _pin(args[0])
        if name == "is_pinned":
            return "pinned" in args[0].untyped_storage().__dict__
        if name == "register_hook":
            own, hook = _gpu_of(args[0]), args[1]
            return func(args[0], lambda gradient: hook(_place(gradient, own)))
        if name == "grad":
            return tuple(map(_place, func(*args, **kwargs), map(_gpu_of, _tensors(args[1]))))

        operands = [*_tensors(args), *_tensors([*kwargs.values()])]
        gpus = [_gpu_of(tensor) for tensor in operands]
        gpu = next((index for index in gpus if index is not None), None)
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # Of ``with torch.device(...)``.
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor) and device is not None:
            return _move("to", args[0], (device, kwargs.get("dtype")), {})
        if device is not None and not isinstance(device, bool):
            gpu = _index_of(device)
            if gpu is not None:
                kwargs = kwargs | {"device": "cpu"}
                if name in ("tensor", "as_tensor", "asarray"):
                    _note(_waits, "upload")
                    return _place(func(*args, **kwargs).clone(), gpu)
        elif gpu is None:
            pass
        elif name in ("numpy", "__array__"):
            raise TypeError(
                f"can't convert cuda:{gpu} device type tensor to numpy. Use Tensor.cpu() first."
            )
        elif name == "get_device":
            return gpu
        elif name in _FACTORIES or name == "as_tensor":
            gpu = gpu if name.endswith("tensor") and isinstance(args[0], Tensor) else None
        elif name in _INDEXING:
            gpu = _check_indexing(name, *args)
        elif name == "copy_" or name in _ANY_DEVICES:
            gpu = gpus[0]
        elif name != "backward":
            writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            gpu = _check_operands(name, operands, gpus, writes)

        generator = kwargs.get("generator")
        if generator is not None and (getattr(generator, "gpu", None) is None) != (gpu is None):
            expected, found = ("cpu", "cuda") if gpu is None else ("cuda", "cpu")
            raise RuntimeError(
                f"Expected a '{expected}' device type for generator but found '{found}'"
            )
        if gpu is None:
            return func(*args, **kwargs)
        if generator is None and name in _RANDOM:
            kwargs = kwargs | {"generator": _state.generators[gpu]}
        return _place(_run_on_gpu(name, func, args, kwargs), gpu)


def _in_mode(function):
    """For Python code that torch calls while the mode has stepped aside."""

    @wraps(function)
    def call(*args, **kwargs):
        active = any(isinstance(mode, _Mode) for mode in _get_current_function_mode_stack())
        with nullcontext() if active else _Mode():
            return function(*args, **kwargs)

    return call


def _wrap(owner, name):
    """Replaces a function by one that gets the original as its first argument."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(
            owner,
            name,
            wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)),
        )

    return install


def _follow_calls():
    """Into threads, backward passes, Python kernels and TorchScript."""
    threading.Thread._bootstrap_inner = _in_mode(threading.Thread._bootstrap_inner)
    os.register_at_fork(after_in_child=partial(setattr, _state, "forked", True))

    @_wrap(torch.autograd, "_engine_run_backward")
    def _(original, roots, *args, **kwargs):
        outer, _state.backward_on = _state.backward_on, _gpu_of(roots[0])
        try:
            return _in_mode(original)(roots, *args, **kwargs)
        finally:
            _state.backward_on = outer

    @_wrap(torch.autograd.function.BackwardCFunction, "apply")
    def _(original, context, *gradients):
        return original(context, *_place(gradients, _state.backward_on))

    @_wrap(torch.library.Library, "impl")
    def _(original, library, name, function, dispatch_key="", **options):
        ours = dispatch_key == "CompositeExplicitAutograd"
        return original(
            library, name, _in_mode(function) if ours else function, dispatch_key, **options
        )

    @_wrap(torch.jit.ScriptFunction, "__call__")
    def _(original, script, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            return _Mode().__torch_function__(partial(original, script), (), args, kwargs)

    @_wrap(Tensor, "_reduce_ex_internal")
    def _(original, tensor, protocol):
        with torch._C.DisableTorchFunction():
            if _gpu_of(tensor) is not None:
                _note(_pickles, "pickle")
            return original(tensor, protocol)

    @_wrap(torch._C, "_group_tensors_by_device_and_dtype")
    def _(original, lists, with_indices=False):
        groups = original(lists, with_indices).items()
        return {(own[0][0][0].device, dtype): own for (_, dtype), own in groups}


def _stub_cuda():
    def set_device(device):
        _thread.device = _index_of(device)

    class on_device:
        def __init__(self, device):
            self.device = device

        def __enter__(self):
            self.before = _current()
            if self.device not in (None, -1):
                set_device(self.device)

        def __exit__(self, *_):
            _thread.device = self.before

    def seed(value):
        for generator in _state.generators:
            generator.manual_seed(value)

    def constant(value):
        return lambda *_, **__: value

    major, minor = map(int, settings.capability.split("."))
    memory = int(settings.memory * 2**30)
    properties = SimpleNamespace(
        name="Simulated GPU",
        major=major,
        minor=minor,
        total_memory=memory,
        multi_processor_count=108,
    )
    torch.Generator = _Generator
    _state.generators += [_Generator(index) for index in range(settings.gpus)]
    vars(torch.cuda).update(
        dict.fromkeys(("init", "_lazy_init", "synchronize", "empty_cache"), constant(None)),
        is_available=constant(True),
        is_initialized=constant(True),
        is_current_stream_capturing=constant(False),
        is_bf16_supported=lambda including_emulation=True: including_emulation or major >= 8,
        device_count=constant(settings.gpus),
        current_device=_current,
        set_device=set_device,
        set_sync_debug_mode=partial(setattr, _state, "sync_mode"),
        device=on_device,
        get_device_name=constant(properties.name),
        get_device_capability=constant((major, minor)),
        get_device_properties=constant(properties),
        get_arch_list=constant([f"sm_{major}{minor}"]),
        default_generators=tuple(_state.generators),
        manual_seed=seed,
        manual_seed_all=seed,
        get_rng_state=lambda device="cuda": _state.generators[_index_of(device)].get_state(),
        set_rng_state=lambda state, device="cuda": _state.generators[_index_of(device)].set_state(
            state
        ),
        mem_get_info=lambda *_: (memory - _state.live, memory),
        memory_allocated=lambda *_: _state.live,
        max_memory_allocated=lambda *_: _state.peak,
        reset_peak_memory_stats=lambda *_: setattr(_state, "peak", _state.live),
    )
    vars(torch.accelerator).update(
        is_available=constant(True),
        current_accelerator=constant(torch.device("cuda")),
        current_device_index=_current,
        set_device_index=set_device,
    )


def _stub_nccl():
    groups = []

    @_wrap(dist, "new_group")
    def _(original, *args, backend=None, **kwargs):
        group = original(*args, backend="gloo" if backend == "nccl" else backend, **kwargs)
        groups.extend([group] * (backend == "nccl"))
        return group

    def checked(original, *args, **kwargs):
        values = [*args, *kwargs.values()]
        if any(value is group for value in values for group in groups):
            for tensor in _tensors(values):
                if not tensor.is_cuda:
                    raise RuntimeError("No backend type associated with device type cpu")
                if tensor.get_device() != _current():
                    raise RuntimeError(
                        f"NCCL got a tensor on {tensor.device} in the process of cuda:{_current()}"
                    )
        with torch._C.DisableTorchFunction():
            return original(*args, **kwargs)

    for name in ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce"):
        _wrap(dist, name)(checked)


def _stand_in_for_triton():
    from gn_plugins.ops import launch, masked

    def compute(name, *args):
        with torch._C.DisableTorchFunction(), torch.autocast("cuda", enabled=False):
            operands = [*_tensors(args)]
            gpu = _check_operands(name, operands, [*map(_gpu_of, operands)], False)
            return _place(getattr(masked, name)(*args), gpu)

    for name in ("forward", "normalize", "backward"):
        setattr(launch, name, partial(compute, name))

    @_wrap(launch, "variant")
    def _(original, *args):
        _kernel_variants[str(variant := original(*args))] += 1
        return variant


def _report():
    counts = {"waits": _waits, "pickled_gpu_tensors": _pickles, "kernel_variants": _kernel_variants}
    line = {"command": sys.orig_argv[1:], "peak_mib": _state.peak >> 20}
    with Path(settings.report).open("a") as file:
        print(
            json.dumps(line | {name: dict(own.most_common()) for name, own in counts.items()}),
            file=file,
        )


def install():
    """Called as each Python process starts."""
    vars(settings).update(json.loads(os.environ[_VARIABLE]))
    import torch._dynamo  # noqa: F401 - its import lists torch's own functions, so it comes before the stubs.

    _follow_calls()
    _stub_cuda()
    _stub_nccl()
    if find_spec("triton") and find_spec("gn_plugins"):
        _stand_in_for_triton()
    if settings.report:
        atexit.register(_report)
    _Mode().__enter__()


@contextmanager
def _refused(message):
    try:
        yield
    except (RuntimeError, TypeError) as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"nothing said: {message}")


def self_test():
    """Planted device bugs must fail, and what CUDA allows must pass."""
    import numpy as np

    gpu, cpu = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)

    class BadBackward(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * cpu)

    bugs = [
        ("two devices", lambda: gpu.t()[0] + cpu),
        ("two devices", lambda: cpu * gpu.sum()),
        ("two devices", lambda: torch.zeros(()).add_(gpu.sum())),
        ("two devices", lambda: torch.cat([gpu, cpu])),
        ("two devices", lambda: torch.nn.Linear(2, 2).cuda()(cpu)),
        ("two devices", lambda: gpu.index_select(0, torch.tensor([0]))),
        ("two devices", lambda: BadBackward.apply(gpu.clone().requires_grad_()).sum().backward()),
        ("indices should be", lambda: cpu[gpu > 0]),
        ("to numpy", lambda: np.asarray(gpu)),
        ("for generator", lambda: torch.randperm(3, device="cuda", generator=torch.Generator())),
        ("for generator", lambda: torch.rand(3, generator=torch.Generator("cuda"))),
        ("cannot pin", gpu.pin_memory),
        ("single memory location", cpu[:1].expand(2, 2).pin_memory),
    ]
    for message, bug in bugs:
        with _refused(message):
            bug()
    assert (gpu[cpu > 0] * cpu.sum()).is_cuda and gpu.cpu().numpy().all() and cpu.is_cpu
    layer = torch.nn.Linear(2, 2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        output = layer(gpu)
        assert (output.dtype, output.sum().dtype) == (torch.bfloat16, torch.float32)
    output.sum().backward()
    assert layer.weight.grad.is_cuda
    print(f"Caught all {len(bugs)} planted bugs.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument(
        "--capability", default="8.0", help="below 8.0 there is no bf16, and below 7.5 no Triton"
    )
    parser.add_argument(
        "--memory", type=float, default=24, help="what each GPU claims to have, in GiB"
    )
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--report", type=os.path.abspath)
    parser.add_argument("--self-test", action="store_true")
    for flag in ("-m", "-c"):
        parser.add_argument(flag, nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    words = ["-m", *options.m] if options.m else ["-c", *options.c] if options.c else options.script
    if options.self_test:
        words = ["-c", "import simulated_gpu; simulated_gpu.self_test()"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "simulated_gpu.py").symlink_to(Path(__file__).resolve())
        Path(folder, "sitecustomize.py").write_text(
            "import simulated_gpu\nsimulated_gpu.install()\n"
        )
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": path, _VARIABLE: json.dumps(vars(options))}
        sys.exit(subprocess.run([sys.executable, *words], env=variables).returncode)


if __name__ == "__main__":
    main()
