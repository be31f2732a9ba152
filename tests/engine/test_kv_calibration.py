import pytest
import torch

from hotloop.kv_calibration import compute_fp8_scale


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_scales_are_powers_of_two_with_16_to_32_times_headroom(dtype):
    amax = torch.tensor([1e-6, 0.3, 1, 28, 5e4])
    scale = compute_fp8_scale(amax, dtype)
    headroom = scale * torch.finfo(dtype).max / amax
    assert ((headroom >= 16) & (headroom < 32)).all()
    assert (scale.frexp().mantissa == 0.5).all()


def test_zero_amax_gets_unit_scale():
    assert compute_fp8_scale(torch.zeros(2), torch.float8_e4m3fn).tolist() == [1, 1]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_non_finite_amax_raises(value):
    with pytest.raises(ValueError, match="inf or NaN"):
        compute_fp8_scale(torch.tensor([1, value]), torch.float8_e4m3fn)
