"""The conditions of a clean verdict, where they concern torch's buffers, gradients and draws."""

import ctypes
import io
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pynative as pn
from pynative.precision.auditor import Auditor
from pynative.precision.criteria import Criteria
from pynative.run_info import Location

F16, BF16 = torch.float16, torch.bfloat16


class WithBuffer(nn.Module):
    def __init__(self, values, body):
        super().__init__()
        self.register_buffer("table", torch.as_tensor(values))
        self.body = body

    def forward(self, *args):
        return self.body(self.table, *args)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def audit(model, fn, *args):
    return pn.audit(pn.torch.wrap(model, fn), *args)


def line_of(finding):
    return linecache.getline(*finding.location).strip()


def test_a_model_on_meta_is_not_ok():
    model = nn.Linear(4, 4, device="meta")
    with pn.autocast(pn.float16):
        report = audit(model, lambda: model((torch.ones(2, 4) * 2).to("meta")))
    assert (report.ok, report.culprit) == (False, None)
    assert "meta" in str(report)


def test_the_dtype_of_an_outer_torch_autocast_must_run():
    def in_bfloat16(x):
        with torch.autocast("cpu", BF16):
            return x @ x

    with torch.autocast("cpu", F16):
        assert audit(None, in_bfloat16, torch.ones(2, 2)).failed == ("tested",)


# Stored state.


def rotary(rates, positions):
    return (positions[:, None] * rates.float()).cos().to(BF16)


def test_a_buffer_is_a_culprit_only_where_its_rounding_changes_the_result():
    rates = 10_000 ** -(torch.arange(16) / 16)
    model, far, near = WithBuffer(rates, rotary), torch.arange(8000, 8008), torch.arange(8)
    assert pn.audit(model, far).ok  # The buffer is still in float32.
    truth = model(far).float()
    report = pn.audit(model.bfloat16(), far)
    assert (report.result - truth).norm() / truth.norm() > 0.5
    assert (report.failed, report.culprit.state_name) == (("stored state",), "table")
    assert line_of(report.culprit).startswith("return (positions[:, None] * rates.float())")
    assert pn.audit(model, near).ok


def test_a_plain_attribute_that_a_method_uses_is_judged_as_a_buffer():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.rates = (10_000 ** -(torch.arange(16) / 16)).bfloat16()

        def angles(self, positions):
            return (positions[:, None] * self.rates.float()).cos()

    module = Rotary()
    report = audit(None, lambda: module.angles(torch.arange(8000, 8008)))
    assert report.culprit.state_name == "rates"


def test_of_several_buffers_the_one_that_matters_is_named():
    sensitive = WithBuffer(7 + torch.rand(64) / 10, lambda table, x: x * (table - 7))
    benign = [WithBuffer(1 + torch.rand(64), torch.mul) for _ in range(2)]
    report = pn.audit(nn.Sequential(benign[0], sensitive, benign[1]).bfloat16(), torch.ones(64))
    assert report.culprit.state_name == "1.table"


@pytest.mark.parametrize(
    "values", [torch.ones(4, 4).tril(), torch.arange(4.0), 2.0 ** torch.arange(-2, 2)]
)
def test_a_buffer_of_masks_positions_or_powers_of_two_is_exact(values):
    model = WithBuffer(values, lambda table, x: (table * 1000).sin() * x).half()
    assert pn.audit(model, torch.ones(4, dtype=F16)).ok


def test_whole_numbers_that_the_cast_has_rounded_are_not_exact():
    model = WithBuffer(torch.arange(1000.0, 1016), lambda table: table.float().sin().to(BF16))
    assert pn.audit(model.bfloat16()).culprit.state_name == "table"


def test_a_constant_whole_buffer_that_matters_is_a_gap():
    model = WithBuffer(torch.full((4,), 0.9999), lambda decay: (1 - decay) * 1000)
    report = pn.audit(model.bfloat16())
    assert (report.result.tolist(), report.culprit) == ([0] * 4, None)
    assert report.failed == ("stored state",)


def test_a_choice_that_the_rounding_of_a_buffer_may_decide_is_a_gap():
    def failed(score, **fields):  # In bfloat16, the buffer's 7.5 is known to within 1 / 64.
        model = WithBuffer([7.5], lambda bias: torch.cat([bias.float(), score]).argmax()).bfloat16()
        auditor = Auditor(Location("test", 1), Criteria(**fields))
        with auditor:
            result = pn.torch.wrap(model, lambda: (model(), score.to(BF16)))()
        return auditor.conclude(result).failed

    close = torch.tensor([7.5 - 1 / 128])
    assert failed(close) == ("stored state",)
    assert failed(close, close_call_reach=1) == ()
    assert failed(torch.tensor([7.0])) == ()


def test_a_saturated_op_that_hides_the_rounding_of_a_buffer_by_luck_is_a_gap():
    def failed(threshold):  # In bfloat16, the buffer's 7.5 is known to within 1 / 64.
        model = WithBuffer([7.5], lambda bias: ((bias.float() - threshold) * 1e4).sigmoid().half())
        return pn.audit(model.bfloat16()).failed

    assert failed(7.5 - 1 / 128) == ("stored state",)
    assert failed(7.45) == ()


def test_a_buffer_that_the_cast_made_infinite_is_a_culprit():
    norm = nn.BatchNorm1d(2).eval()
    norm.running_var.fill_(2e5)
    report = pn.audit(norm.half(), torch.full((1, 2), 1000, dtype=F16))
    assert report.result.tolist() == [[0, 0]]
    assert (report.culprit.kind, report.culprit.state_name) == ("overflow", "running_var")


def test_an_infinite_buffer_is_harmless_only_while_it_acts_as_a_mask():
    x, keep = torch.tensor([1, 2, 3], dtype=F16), torch.tensor([1, 1, 0], dtype=F16)
    multiplied = WithBuffer(-1e9, lambda hidden: (x + (1 - keep) * hidden).softmax(-1))
    report = pn.audit(multiplied.half())
    assert report.result.isnan().all() and report.culprit.state_name == "table"
    selected = WithBuffer(-1e9, lambda hidden: torch.where(keep > 0, x, hidden).softmax(-1))
    assert pn.audit(selected.half()).ok


# Values that the audit must follow.


@pytest.mark.parametrize(("passes", "total"), [(200, 200), (400, 256)])
def test_a_gradient_is_followed_through_accumulation(passes, total):
    layer = nn.Linear(1, 1, bias=False).bfloat16()

    def accumulate():
        for _ in range(passes):
            layer(torch.ones(1, dtype=BF16)).sum().backward()

    report = audit(layer, accumulate)
    assert (layer.weight.grad.item(), report.ok) == (total, total == passes)
    assert report.ok or "Fix: sum the gradients in float32." in str(report)


def test_a_draw_that_is_zero_only_in_16_bits_is_a_culprit_where_it_matters():
    report = audit(None, lambda: torch.rand(10_000, dtype=BF16).log().mean())
    assert report.result.isinf() and report.culprit.origin == "random draw"
    assert audit(None, lambda: torch.rand(10_000, dtype=BF16).mean()).ok
    assert audit(None, lambda: F.dropout(torch.ones(100, dtype=BF16)) * 3).ok


def test_an_epsilon_that_depends_on_the_dtype_is_a_gap_where_it_matters():
    def normalised(x):
        return x / (x.abs() + torch.finfo(x.dtype).eps)

    report = audit(None, normalised, torch.tensor([1e-3], dtype=F16))
    assert (report.culprit, report.failed) == (None, ("accurate",))
    assert audit(None, normalised, torch.tensor([10], dtype=F16)).ok


def test_a_16_bit_tensor_that_a_c_extension_fills_is_a_gap():
    def extension(x):
        doubled = x * 2
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), doubled.data_ptr(), out.nbytes)
        return out + 1

    report = audit(None, extension, torch.rand(64).half())
    assert report.failed == ("followed",)
    assert "C extension" in str(report)


def test_a_comparison_of_an_address_is_not_one_of_values():
    def aligned(x):
        squares = x * x  # The last one is 0 in float16 alone.
        return squares.clone() if squares.data_ptr() % 16 != 0 else squares

    assert audit(None, aligned, torch.tensor([1.0] * 63 + [2**-14], dtype=F16)).ok


def test_a_tensor_that_the_collector_has_emptied_does_not_stop_the_search_for_survivors():
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    tp_clear = get_slot(("PyType_GetSlot", ctypes.pythonapi))(torch.Tensor, 51)
    emptied, kept = torch.ones(1), []
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(tp_clear)(emptied)
    report = audit(None, lambda x: kept.append(x * x), torch.tensor([300.0], dtype=F16))
    assert "outlives the function" in str(report)


def test_uninitialized_memory_that_other_code_fills_is_not_read():
    def filled(x):
        out = torch.empty(4)
        out.numpy()[:] = 1
        return x * 3 * out

    torch.use_deterministic_algorithms(True)  # Then `empty` holds NaNs.
    try:
        assert audit(None, filled, torch.ones(4, dtype=F16)).ok
    finally:
        torch.use_deterministic_algorithms(False)


def test_saving_a_tensor_reads_it():
    def save(x):
        torch.save({"square": x * x}, io.BytesIO())
        return x * 2

    report = audit(None, save, torch.full((3,), 300, dtype=F16))
    assert [each.kind for each in report.findings if each.harmful] == ["overflow"]


def test_float8_tensors_are_followed():
    report = audit(None, lambda x: x.to(torch.float8_e5m2).float(), torch.tensor([1, 1e5]))
    assert (report.gaps, report.culprit.kind, report.culprit.index) == ((), "overflow", (1,))


def test_a_whole_number_that_python_reads_must_be_exact():
    report = audit(None, lambda t: t.half().item(), torch.tensor(3001))
    assert (report.culprit.true_value, report.culprit.value) == (3001, 3000)


# Training.


def scaled_steps(batches, then=torch.positive):
    """The gradient is the scale, which fits float16 once it has backed off to 32,768."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.01), torch.amp.GradScaler("cpu")

    def train():
        for batch in batches:
            with torch.autocast("cpu", F16):
                loss = then(layer(torch.tensor([batch]))).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return audit(layer, train)


def test_a_step_that_the_scaler_skips_is_a_note():
    report = scaled_steps([1.0, 1.0])
    assert (report.ok, report.steps, report.skipped_steps) == (True, 2, 1)


def test_a_run_in_which_no_step_is_taken_has_a_culprit():
    assert scaled_steps([1.0]).culprit.op_grad_info is not None


def test_a_skipped_step_does_not_hide_an_overflow_in_the_forward_pass():
    culprit = scaled_steps([1.0, 1.0, 1e6]).culprit
    assert (culprit.kind, culprit.op_grad_info) == ("overflow", None)


def test_last_steps_that_no_scale_would_save_are_a_gap():
    def norm_of_square(y):  # For a tiny y, the square is 0 in float16, and its root's gradient inf.
        return (y * y).sqrt()

    report = scaled_steps([0.1] * 4 + [1e-5], norm_of_square)
    assert (report.culprit, report.failed) == (None, ("accurate",))
    assert scaled_steps([0.1] * 4 + [1e-5, 0.1], norm_of_square).ok
    assert scaled_steps([1.0, 1.0, 4.0]).ok  # A smaller scale would save this last step.


def test_a_returned_gradient_keeps_its_error_after_it_is_clipped():
    weight = torch.ones(2, 2, requires_grad=True)

    def step():
        (weight.half().float() * 1e-9).sum().backward()
        nn.utils.clip_grad_norm_([weight], 1.0)
        return weight.grad

    assert audit(None, step).errors == {"result": 1.0}


# The words of a report.


def test_a_fault_in_a_custom_backward_has_its_own_line():
    class Amplify(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 300 * 300 / 300

    x = torch.ones(1, dtype=F16, requires_grad=True)
    report = audit(None, lambda: Amplify.apply(x).sum().backward())
    assert line_of(report.culprit) == "return gradient * 300 * 300 / 300"
    assert "backward pass of aten." not in str(report)


def test_an_underflow_in_the_backward_pass_of_a_cast_is_the_gradient_of_that_cast():
    x = torch.ones(2, 2, dtype=F16, requires_grad=True)
    report = audit(None, lambda: (x.float() * 1e-9).sum().backward())
    assert str(report).startswith("Culprit: underflow to zero in the gradient of the cast")


def test_a_weight_is_called_the_layers_weight():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight.data.fill_(1e5)
    with pn.autocast(pn.float16):
        report = pn.audit(model, torch.ones(1, 1))
    assert "overflow in the cast of the layer's weight for aten.addmm" in str(report)


def test_a_dtype_mismatch_gets_a_note_with_each_operands_line():
    def mismatched(x):
        low = x.half() + 1
        return low @ torch.ones(2, 2)

    with pytest.raises(RuntimeError) as caught:
        audit(None, mismatched, torch.ones(2, 2))
    first = mismatched.__code__.co_firstlineno
    _, low, wide = caught.value.__notes__[0].splitlines()
    assert "float16[2, 2]" in low and f"test_torch_conditions.py:{first + 1}" in low
    assert "float32[2, 2]" in wide and f"test_torch_conditions.py:{first + 2}" in wide
