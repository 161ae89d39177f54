from math import inf, nan

import pytest
import torch

from gradsurgery._autograd.saved import bits
from gradsurgery._autograd.saved.bits import pack_codes, pack_mask, pack_positive, unpack_codes, unpack_mask

SHAPES = [(), (0,), (3, 0), (1,), (7,), (8,), (3, 5, 7), (1024,), (1025,), (3, 1001)]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(bits, "_CPU_CHUNK", 1024)


def normal(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_codes_come_back_from_the_fewest_bytes(width):
    codes = torch.randint(1 << width, (4096,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    packed = pack_codes(codes, width)
    assert packed.untyped_storage().nbytes() == 4096 * width // 8
    assert torch.equal(unpack_codes(packed, width), codes)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32, torch.bfloat16])
def test_mask_comes_back_from_one_bit_an_element(shape, dtype):
    mask = normal(shape) > 0
    packed = pack_mask(mask)
    assert packed.dtype == torch.uint8
    assert packed.untyped_storage().nbytes() == (mask.numel() + 7) // 8
    torch.testing.assert_close(unpack_mask(packed, shape, dtype), mask.to(dtype), rtol=0, atol=0)


def test_neither_mask_nor_packed_bytes_are_written_to():
    mask = (normal(3000) > 0)[3:]
    original = mask.clone()
    packed = pack_mask(mask)
    unpack_mask(packed, mask.shape).fill_(True)
    assert torch.equal(mask, original)
    assert torch.equal(unpack_mask(packed, mask.shape), original)


@pytest.mark.parametrize("shape", SHAPES)
def test_positive_has_the_layout_of_a_mask(shape):
    tensor = normal(shape)
    assert torch.equal(pack_positive(tensor), pack_mask(tensor > 0))
    assert torch.equal(tensor, normal(shape))


@pytest.mark.parametrize("dtype", FLOATS)
def test_positive_is_where_relu_passes_a_gradient(dtype):
    denormal = torch.finfo(dtype).tiny / 4
    # Repeated, to reach both the vectorised loop and its scalar tail.
    values = [0.0, -0.0, nan, -nan, inf, -inf, denormal, -denormal, 0.5, -0.5, 256.0] * 13
    tensor = torch.tensor(values, dtype=dtype, requires_grad=True)
    tensor.relu().sum().backward()
    assert torch.equal(unpack_mask(pack_positive(tensor.detach()), tensor.shape, dtype), tensor.grad)


def test_no_value_is_read_on_the_host():
    tensor = torch.empty(5, 1_000_001, device="meta")
    mask = unpack_mask(pack_positive(tensor), tensor.shape)
    assert (mask.shape, mask.device) == (tensor.shape, tensor.device)
