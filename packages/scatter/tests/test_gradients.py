"""Derivatives against finite differences, and the ways in which autograd can go silently wrong."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from geomops.scatter import scatter, segment_csr

every_reduction = pytest.mark.parametrize("how", ["sum", "mean", "mul", "min", "max"])


def assert_derivatives(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    assert gradcheck(function, inputs, nondet_tol=1e-12)
    assert gradgradcheck(function, inputs, nondet_tol=1e-12, fast_mode=True)


def test_first_and_second_derivatives(call, device, example):
    src, index = example(device, 16, 2, torch.float64)
    assert_derivatives(lambda src: call(src, index // 3), src)


@every_reduction
def test_derivatives_through_out(how, device):
    src, old = torch.randn(2, 6, 2, dtype=torch.float64, device=device)
    index = torch.tensor([4, 0, 4, 1, 4, 0], device=device)
    assert_derivatives(lambda src, old: scatter(src, index, 0, old.clone(), reduce=how), src.clone(), old.clone())


@every_reduction
def test_derivatives_reach_out_when_the_source_needs_none(how, device):
    src, old = torch.randn(2, 4, dtype=torch.float64, device=device)
    index = torch.tensor([2, 0, 2, 1], device=device)
    assert_derivatives(lambda old: scatter(src, index, 0, old.clone(), reduce=how), old.clone())


@pytest.mark.parametrize("how", ["sum", "mean", "min", "max"])
def test_derivatives_through_an_overwritten_out(how, device):
    src, old = torch.randn(6, dtype=torch.float64, device=device), torch.randn(3, dtype=torch.float64, device=device)
    indptr = torch.tensor([1, 3, 3, 5], device=device)
    assert_derivatives(lambda src, old: segment_csr(src, indptr, old.clone(), how), src, old)


@pytest.mark.parametrize("zeros", [1, 2, 3])
@pytest.mark.parametrize("old", [None, 0, 1.5])
def test_derivatives_of_a_product_with_zeros(zeros, old, device):
    src = torch.tensor([2, -3, 0.5, 4, 1.5, -2], dtype=torch.float64, device=device)
    src[:zeros] = 0
    index = torch.tensor([0, 0, 0, 0, 1, 1], device=device)
    if old is None:
        assert_derivatives(lambda src: scatter(src, index, reduce="mul"), src)
    else:
        assert_derivatives(
            lambda src, old: scatter(src, index, out=old.clone(), reduce="mul"), src, src.new_full([2], old)
        )


@every_reduction
def test_writing_to_out_is_noticed_by_autograd(how, device, example):
    src, index = example(device)
    out = torch.ones(16, 4, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    scatter(src, index, 0, out, reduce=how)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_writing_to_a_segments_out_is_noticed_by_autograd(device):
    out = torch.ones(1, device=device)
    loss = torch.ones_like(out, requires_grad=True) * out
    segment_csr(torch.ones(2, device=device), torch.tensor([0, 2], device=device), out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_a_result_may_be_changed_in_place(how, device, example, with_gradient):
    src, index = example(device)
    expected = with_gradient(lambda src: scatter(src, index, 0, reduce=how).relu(), src)
    torch.testing.assert_close(with_gradient(lambda src: scatter(src, index, 0, reduce=how).relu_(), src), expected)


def test_editing_the_index_before_backward_is_harmless_or_refused(call, device, example):
    src, index = example(device)
    src.requires_grad_()
    loss = call(src, index).square().sum()
    expected = torch.autograd.grad(loss, src, retain_graph=True)
    index.zero_()
    try:
        outcome = torch.allclose(torch.autograd.grad(loss, src)[0], expected[0], atol=1e-5)
    except RuntimeError as error:
        outcome = "modified by an inplace operation" in str(error)
    assert outcome


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_right_or_refused(call, mode, device, example):
    src, index = example(device, dtype=torch.float64)
    expected = torch.autograd.functional.jvp(lambda src: call(src, index), src, src.cos())[1]
    with mode(), forward_ad.dual_level():
        try:
            outcome = forward_ad.unpack_dual(call(forward_ad.make_dual(src, src.cos()), index)).tangent.allclose(
                expected
            )
        except RuntimeError as error:
            outcome = "no forward-mode derivative" in str(error)
    assert outcome


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant, device, example):
    src, index = example(device)
    plain, recomputed = src.clone().requires_grad_(), src.clone().requires_grad_()
    call(plain, index).sin().sum().backward()
    checkpoint(call, recomputed, index, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(recomputed.grad, plain.grad)
