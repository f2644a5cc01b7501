import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

from ckdsl.errors import ArgumentError
from ckdsl.runtime import dlpack
from ckdsl.runtime.arrays import allocator, as_numpy, current_stream, describe

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed and stepped": lambda x: x[::-1, 1::2],
    "one element": lambda x: x[1, 2, ...],
}


class Foreign:
    """An array of some other library: it has DLPack and nothing else."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("wrap", [np.asarray, Foreign, Legacy])
def test_a_description_addresses_the_same_elements(wrap, view):
    original = VIEWS[view](np.arange(24, dtype=np.int32).reshape(4, 6))
    array = describe(wrap(original))
    assert (array.dtype, array.shape, array.gpu, array.writable) == (np.int32, original.shape, None, True)
    assert [4 * step for step in array.strides] == list(original.strides)
    np.testing.assert_array_equal(as_numpy(array), original)
    as_numpy(array)[...] = -1
    assert (original == -1).all()


@pytest.mark.parametrize("name", [*NARROW, "bool", "uint64", "float16"])
def test_every_element_type_survives_the_round_trip(name):
    original = np.arange(6).astype(getattr(ml_dtypes, name, name)).reshape(2, 3).T
    view = as_numpy(describe(original))
    assert view.dtype == original.dtype
    assert np.shares_memory(view, original)
    assert view.tobytes() == original.tobytes()


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_broadcast_and_empty_arrays(wrap):
    array = describe(wrap(np.broadcast_to(np.arange(3.0), (2, 3))))
    assert (array.strides, array.writable) == ((0, 1), False)
    assert not as_numpy(array).flags.writeable
    assert as_numpy(describe(wrap(np.zeros((3, 0), np.float32)))).shape == (3, 0)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, Legacy])
def test_memory_lives_exactly_as_long_as_its_views(wrap):
    original = np.arange(5.0)
    alive = weakref.ref(original)
    view = as_numpy(describe(wrap(original)))
    del original
    gc.collect()
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ([1.0], "not list"),
        (np.zeros(4, ">f4"), "swapped"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "not aligned"),
        (np.zeros(4, "f4,u1")["f0"], r"strides of \(5,\) bytes"),
        (np.zeros(2, object), "unsupported element type object"),
        (Foreign(np.zeros(2, np.complex64)), "unsupported element type"),
        (Legacy(np.broadcast_to(1.0, 3)), "cannot be shared"),
    ],
)
def test_unusable_arguments_are_refused(argument, cause):
    with pytest.raises(ArgumentError, match=cause):
        describe(argument)


@pytest.mark.parametrize(
    ("device_type", "stream", "named"), [(dlpack.CUDA, 0, 1), (dlpack.ROCM, 0, 0), (dlpack.CUDA, 4096, 4096)]
)
def test_a_gpu_producer_is_told_the_stream_in_the_protocols_terms(device_type, stream, named):
    class OnGpu:
        def __dlpack_device__(self):
            return device_type, 3

        def __dlpack__(self, stream, max_version):
            self.stream = stream
            return np.zeros(2).__dlpack__()

    array = describe(producer := OnGpu(), stream)
    assert (producer.stream, array.gpu) == (named, 3)
    with pytest.raises(ArgumentError, match="on GPU 3"):
        as_numpy(array)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_host_arrays_get_numpy_outputs_and_the_default_stream(wrap):
    example = wrap(np.zeros(1))
    out = allocator(example, np.dtype(ml_dtypes.bfloat16))((2, 3), 0)[0]
    assert (type(out), out.shape, out.dtype) == (np.ndarray, (2, 3), ml_dtypes.bfloat16)
    assert current_stream(example) == 0


@pytest.mark.parametrize("name", [*NARROW, "bool", "int64", "float32"])
def test_torch_tensors_read_the_same_directly_and_through_dlpack(name):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, name)).T[1:]
    array = describe(tensor)
    assert array == describe(Foreign(tensor)) == describe(Legacy(tensor))
    assert array.dtype.name == name
    np.testing.assert_array_equal(as_numpy(array).astype(np.float32), tensor.float().numpy())
    assert allocator(tensor, np.dtype(array.dtype))((2,), 0)[0].dtype == tensor.dtype


def test_torch_parameters_are_accepted_and_tensors_without_memory_are_not():
    torch = pytest.importorskip("torch")
    assert as_numpy(describe(torch.nn.Parameter(torch.ones(2)))).tolist() == [1, 1]
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(ArgumentError):
            describe(tensor)
