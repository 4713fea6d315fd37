"""Under each of torch's tools, every public call gives the right result, or an error of ours that names the limit."""

import re
import sys
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

OUR_REFUSALS = "needed now|depends on the data|pass dim_size as an int|no forward-mode derivative|no second derivative"
# Under torch.func these must work, and may not refuse.
DIFFERENTIABLE = re.compile(r"scatter\.|graphconv\.|correlation\.|\w+\.convolve")


class Trial:
    """A public call as a function of its tensors, with a second set of them that has other values."""

    def __init__(self, call, device, tensors_in):
        self.arguments, self.call, self.tensors_in = call.on(device), call, tensors_in
        self.names = [name for name, value in self.arguments.items() if torch.is_tensor(value)]
        self.floats = [name for name in self.names if self.arguments[name].is_floating_point()]

    def of(self, names):
        def function(*tensors):
            arguments = {**self.arguments, **dict(zip(names, tensors, strict=True))}
            if "out" in arguments:
                arguments["out"] = arguments["out"] + 0 * arguments["src"].sum()
            return tuple(each.clone() for each in self.tensors_in(self.call.function(**arguments)))

        return function

    def given(self, names):
        return tuple(self.arguments[name].clone() for name in names)

    def others(self, names):
        """Other values, and other structure where any order of the rows is valid."""
        reordered = ("index", "edges", "faces", "keys", "coors", "coordinates", "rows", "mask", "pidx", "points")
        return tuple(
            (value.flip(0) * 0.5 if value.is_floating_point() else value.roll(1, 0) if name in reordered else value)
            for name, value in zip(names, self.given(names), strict=True)
        )

    def features(self):
        """The floating arguments that decide no structure."""
        positions = ("coordinates", "pointcloud", "coords", "x", "face_vertices", "feature_grids")
        return [name for name in self.floats if name not in positions]


@pytest.fixture
def trial(public_call, device, tensors_in):
    if not public_call.takes_tensors:
        pytest.skip("takes no tensor")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield Trial(public_call, device, tensors_in)


def right_or_refused(make, expected, may_refuse=True):
    try:
        run = make()
    except RuntimeError as error:
        if may_refuse and re.search(OUR_REFUSALS, str(error)):
            return
        raise
    torch.testing.assert_close(list(run()), list(expected()), rtol=1e-4, atol=1e-4, equal_nan=True)


TRACERS = {
    "jit": lambda function, inputs: torch.jit.trace(function, inputs, check_trace=False),
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("inputs", ["all", "features"])
def test_a_trace_serves_other_inputs(trial, tracer, inputs):
    names = trial.names if inputs == "all" else trial.features()
    if not names:
        pytest.skip("has no features")
    function = trial.of(names)

    def make():
        traced = TRACERS[tracer](function, trial.given(names))
        return lambda: traced(*trial.others(names))

    right_or_refused(make, lambda: function(*trial.others(names)))


def test_fake_tensors_get_the_real_shapes(trial):
    function, given = trial.of(trial.names), trial.given(trial.names)

    def shapes(results):
        return [(each.dtype == torch.float32, *each.shape) for each in results]

    def make():
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            results = function(*map(mode.from_tensor, given))
        return lambda: shapes(results)

    right_or_refused(make, lambda: shapes(function(*given)))


def loss_of(trial, names):
    function = trial.of(names)
    return lambda *tensors: sum(each.sin().sum() for each in function(*tensors) if each.is_floating_point())


@pytest.fixture
def differentiable(trial):
    """The names of the features, the loss as their function, and its gradients by autograd."""
    names = trial.features()
    leaves = [each.requires_grad_() for each in trial.given(names)]
    loss = loss_of(trial, names)
    if not names or not getattr(total := loss(*leaves), "requires_grad", False) or trial.call.updates_buffers:
        pytest.skip("has no gradient, or changes a buffer, which torch.func refuses")
    return names, loss, torch.autograd.grad(total, leaves, materialize_grads=True)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev], ids=["grad", "jacrev"])
def test_torch_func_gives_the_gradients(trial, differentiable, transform):
    names, loss, expected = differentiable

    def make():
        gradients = transform(loss, argnums=tuple(range(len(names))))(*trial.given(names))
        return lambda: gradients

    right_or_refused(make, lambda: expected, may_refuse=not DIFFERENTIABLE.match(trial.call.name))


def test_gradients_of_gradients(trial, differentiable):
    names, loss, _ = differentiable
    first, *rest = trial.given(names)

    def make():
        result = torch.func.grad(lambda x: torch.func.grad(loss)(x, *rest).square().sum())(first)
        return lambda: [result]

    def expected():
        x = first.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(x, *rest), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x, materialize_grads=True)

    is_lookup = re.search("CorrBlock|lookup", trial.call.name)
    right_or_refused(make, expected, may_refuse=is_lookup or not DIFFERENTIABLE.match(trial.call.name))


def test_forward_mode_is_right_or_refused(trial, differentiable):
    names, loss, gradients = differentiable
    given, along = trial.given(names), trial.others(names)

    def tangent():
        result = torch.func.jvp(loss, given, along)[1]
        return lambda: [result]

    def second_derivative():
        result = torch.func.jvp(lambda x: torch.func.grad(loss)(x, *given[1:]), given[:1], along[:1])[1]
        return lambda: [result]

    right_or_refused(tangent, lambda: [sum((a * b).sum() for a, b in zip(gradients, along, strict=True))])
    right_or_refused(
        second_derivative, lambda: [torch.autograd.functional.vhp(lambda x: loss(x, *given[1:]), given[0], along[0])[1]]
    )


@pytest.mark.parametrize("inputs", ["all", "features", "first"])
def test_vmap(trial, inputs):
    names = {"all": trial.names, "features": trial.features(), "first": trial.features()[:1]}[inputs]
    if not names or trial.call.updates_buffers:
        pytest.skip("has no features, or changes a buffer, which torch.func refuses")
    function, batch = trial.of(names), (trial.given(names), trial.others(names))

    def make():
        results = torch.func.vmap(function, -1)(*(torch.stack(pair, -1) for pair in zip(*batch, strict=True)))
        return lambda: results

    def expected():
        return [torch.stack(pair) for pair in zip(*(function(*each) for each in batch), strict=True)]

    must_work = inputs != "all" and DIFFERENTIABLE.match(trial.call.name) and "oxeliz" not in trial.call.name
    right_or_refused(make, expected, may_refuse=not must_work)


def test_a_gradient_for_each_sample(trial, differentiable):
    names, loss, _ = differentiable
    (first, *rest), other = trial.given(names), trial.others(names)[0]
    gradient = torch.func.grad(lambda x: loss(x, *rest))

    def make():
        results = torch.func.vmap(gradient)(torch.stack([first, other]))
        return lambda: results

    right_or_refused(make, lambda: [gradient(first), gradient(other)], not DIFFERENTIABLE.match(trial.call.name))


def test_functionalize(trial):
    function = trial.of(trial.names)

    def make():
        results = torch.func.functionalize(function)(*trial.given(trial.names))
        return lambda: results

    if not trial.call.updates_buffers:
        right_or_refused(make, lambda: function(*trial.given(trial.names)))


def test_counting_operations_changes_no_result(trial):
    function = trial.of(trial.names)
    with FlopCounterMode(display=False):
        counted = function(*trial.given(trial.names))
    torch.testing.assert_close(counted, function(*trial.given(trial.names)), rtol=1e-4, atol=1e-4, equal_nan=True)


QUERIES = {"wanted_plan", "should_sort", "cluster_hops"}  # these launch nothing


def native_calls(run):
    """The names of the extensions' functions that `run` calls."""
    names = []

    def note(frame, event, function):
        if event == "c_call" and str(getattr(function, "__module__", "")).endswith("._native"):
            names.append(function.__name__)

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return [name for name in names if name not in QUERIES]


def forward_and_backward(trial):
    names = trial.features()
    results = trial.of(names)(*(each.requires_grad_() for each in trial.given(names)))
    if needing := [each.sum() for each in results if each.requires_grad]:
        with torch.autograd.set_multithreading_enabled(False):
            sum(needing).backward()


def test_a_mode_sees_every_kernel(trial):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    with Watch():
        called = native_calls(lambda: forward_and_backward(trial))
    assert len(called) <= sum(name.startswith("geomops") for name in seen)


def test_a_profile_names_every_kernel(trial):
    with torch.autograd.profiler.profile() as profile:
        called = native_calls(lambda: forward_and_backward(trial))
    assert len(called) <= sum(event.name.startswith("geomops") for event in profile.function_events)


def test_the_count_of_native_calls_can_see_them(public_calls):
    call = public_calls["scatter.scatter_sum"]
    assert native_calls(lambda: call.function(**call.on("cpu"))) == ["sum"]
