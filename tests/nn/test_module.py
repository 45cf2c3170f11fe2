"""What `tilewise.nn.Module` adds to PyTorch's: registration and lifetime."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import OrderedDict, deque, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from helpers import DEVICE, randn
from tilewise import kernels, nn

Pair = namedtuple("Pair", "first second")


def layer():
    return nn.Linear(2, 2, bias=False)


def parameter():
    return torch.nn.Parameter(torch.randn(2))


def keys(model):
    return [key.removesuffix(".weight") for key in model.state_dict()]


class Holder(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return args, kwargs


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = layer()
        self._blocks = blocks = []
        self.heads = {"a": layer(), "b": (layer(), [layer()])}
        self.scales = [parameter()]
        self.last = layer()
        self.skips = []
        for _ in range(2):
            blocks.append(layer())

    def forward(self, x):
        self.skips = []
        for block in self._blocks:
            self.skips.append(x)
            x = block(x)
        return self.heads["b"][1][0](x + self.skips.pop()) * self.scales[0]


class Twin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        Layers, linear = torch.nn.ModuleList, lambda: torch.nn.Linear(2, 2, bias=False)
        self.stem = linear()
        self._blocks = Layers([linear(), linear()])
        self.heads = torch.nn.ModuleDict({"a": linear(), "b": Layers([linear(), Layers([linear()])])})
        self.scales = torch.nn.ParameterList([parameter()])
        self.last = linear()

    forward = Net.forward


def test_collections_get_the_keys_and_order_of_containers():
    ours, theirs = Net().to(DEVICE), Twin().to(DEVICE)
    assert keys(ours) == keys(theirs)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    x = randn(3, 2)
    for source, target in ((ours, theirs), (Twin().to(DEVICE), ours)):
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target(x), source(x))
    assert type(ours.skips) is list


WALKS = {
    "parameters": lambda model, new: any(p is new.weight for p in model.parameters()),
    "state_dict": lambda model, new: "0.later.0.weight" in model.state_dict(),
    "load_state_dict": lambda model, new: model.load_state_dict({"0.later.0.weight": torch.ones(2, 2)}),
    "apply": lambda model, new: model.apply(lambda m: setattr(m, "seen", True)) and new.seen,
    "to": lambda model, new: model.double() and new.weight.dtype == torch.float64,
    "train": lambda model, new: model.eval() and not new.training,
    "repr": lambda model, new: "Linear" in repr(model),
}


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize("walk", WALKS)
def test_a_layer_added_after_init_is_registered(walk, assigned):
    model, new = torch.nn.Sequential(Holder(later=[])), layer()
    if assigned:
        model[0].later = [new]
    else:
        model[0].later.append(new)
    assert WALKS[walk](model, new)


def test_registered_lists_can_grow_be_replaced_and_be_deleted():
    model = Holder(layers=[layer()], last=layer())
    model.layers.append(layer())
    model.layers += [layer()]
    assert keys(model) == ["layers.0", "layers.1", "layers.2", "last"]
    model.layers = {"x": layer()}
    assert keys(model) == ["layers.x", "last"]
    model.layers = []
    assert keys(model) == ["last"]
    model.layers = 3
    model.other = [layer()]
    del model.other
    assert keys(model) == ["last"] and not model._forward_pre_hooks


@pytest.mark.parametrize("use", [keys, lambda model: list(model.parameters())])
def test_appending_to_a_replaced_list_raises(use):
    inner = [layer()]
    model = Holder(layers={"inner": inner})
    use(model)
    inner.append(layer())
    with pytest.raises(RuntimeError, match=r"Holder\.layers.*ModuleList"):
        use(model)


def test_a_replaced_list_does_not_keep_a_removed_layer():
    model = Holder(layers=[layer(), layer()])
    removed = weakref.ref(model.layers.pop(0))
    assert keys(model) == ["layers.0"] and removed() is None


@given(st.lists(st.sampled_from(["append", "extend", "__iadd__"]), max_size=4), st.integers(0, 2))
def test_a_bounded_deque_keeps_its_last_layers(methods, start):
    expected = deque([layer() for _ in range(start)], maxlen=2)
    model = Holder(pool=expected.copy())
    for method in methods:
        new = layer() if method == "append" else [layer() for _ in range(3)]
        getattr(expected, method)(new)
        getattr(model.pool, method)(new)
        assert list(model.parameters()) == [member.weight for member in expected]
        assert list(model.pool) == list(expected)


def test_a_bounded_deque_refuses_what_it_cannot_bound():
    with pytest.raises(IndexError, match="maximum size"):
        Holder(pool=deque([layer()], maxlen=1)).pool.insert(0, layer())
    with pytest.raises(TypeError, match="maxlen"):
        Holder(pool=deque([parameter()], maxlen=2))


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_dict_of_parameters_has_the_order_of_a_parameter_dict(kind):
    class Model(nn.Module):
        def __init__(self, container):
            super().__init__()
            self.scales = container(kind(z=parameter(), b=parameter()))
            self.scales["a"] = parameter()

    ours, theirs = Model(kind), Model(torch.nn.ParameterDict)
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters())) == keys(ours)
    assert list(ours.scales) == ["z", "b", "a"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_sorts_a_dict_that_is_not_registered_yet_as_its_original_does(duplicate):
    model = Holder()
    model.scales = {"z": parameter(), "a": parameter()}
    assert keys(duplicate(model)) == keys(model) == ["scales.a", "scales.z"]


def test_calls_are_pytorchs():
    model = Holder(layers=[[layer()], (layer(),)], sizes=[1, 2], shape=(3, 4), outputs=[])
    assert model(1, b=2) == ((1,), {"b": 2})
    assert not model._forward_pre_hooks
    assert nn.Module.__call__ is torch.nn.Module.__call__


def test_init_may_walk_the_model_and_go_on_appending():
    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = self.same = [layer()]
            self.apply(lambda m: isinstance(m, nn.Linear) and torch.nn.init.zeros_(m.weight))

    class Derived(Base):
        def __init__(self):
            super().__init__()
            self.same.append(layer())

    model = Derived()
    assert keys(model) == ["layers.0", "layers.1"] and model.same is model.layers
    assert not model.layers[0].weight.any()
    del model.layers
    assert keys(model) == ["same.0", "same.1"]


@pytest.mark.parametrize("list_first", [True, False])
def test_a_list_that_is_also_a_sequential_adds_no_keys(list_first):
    layers = [layer(), layer()]
    attributes = [("layers", layers), ("net", nn.Sequential(*layers))]
    model = Holder(**dict(attributes if list_first else attributes[::-1]))
    assert keys(model) == ["net.0", "net.1"]
    layers.append(layer())
    assert len(list(model.parameters())) == 3


def test_a_layer_used_twice_has_one_set_of_parameters():
    assert len(list(Holder(layers=[layer()] * 3).parameters())) == 1


def test_mixed_collections_keep_their_other_items():
    constant = torch.ones(2)
    model = Holder(steps=[("a", layer()), torch.relu, None, constant], by_stride={2: layer()}, pair=Pair(layer(), 5))
    assert keys(model) == ["steps.0.1", "by_stride.2", "pair.0"]
    assert list(model.steps)[1:3] == [torch.relu, None] and model.steps[-1] is constant
    assert list(model.by_stride) == [2] and model.pair.first is model.pair[0] and model.pair.second == 5
    assert keys(pickle.loads(pickle.dumps(model))) == keys(model) and "Linear" in repr(model)


def test_collections_beside_layers_stay_real_and_may_get_layers_later():
    model = Holder(parts={"net": layer(), "losses": [], "extra": []}, steps=[layer(), 1])
    model.parts["losses"].append(0.5)
    model.parts["extra"].append(layer())
    model.parts["new"] = [layer()]
    model.steps.append({"a": layer()})
    assert keys(model) == ["parts.net", "parts.extra.0", "parts.new.0", "steps.0", "steps.2.a"]
    assert model.parts["losses"] == [0.5]


def test_a_list_assigned_before_the_base_class_is_initialised():
    @dataclasses.dataclass(eq=False)
    class Fields(nn.Module):
        layers: list

        def __post_init__(self):
            super().__init__()

    assert keys(Fields([layer()])) == ["layers.0"]


def test_what_cannot_be_registered_raises():
    with pytest.raises(KeyError, match="training"):
        Holder(parts={"net": layer(), "training": True})
    with pytest.raises(TypeError, match="set"):
        Holder(layers={layer()})
    for other in (layer(), 1):
        with pytest.raises(KeyError, match="train"):
            Holder(layers={"train": layer(), "other": other})


def test_a_list_may_refer_to_the_parent():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Holder(owner=[self], own=layer())

    assert keys(Parent().eval()) == ["child.own"]


@given(
    st.recursive(
        st.sampled_from([layer, parameter, int]).map(lambda make: make()),
        lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(st.sampled_from("abc"), items),
        max_leaves=8,
    )
)
def test_any_nesting_is_registered_under_its_path(tree):
    def leaves(value, path):
        if not isinstance(value, list | tuple | dict):
            return {path: value}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in leaves(item, (*path, key)).items()}

    model, expected = Holder(tree=tree), set()
    for path, leaf in leaves(tree, ()).items():
        found = model.tree
        for key in path:
            found = found[key]
        assert found is leaf
        if not isinstance(leaf, int):
            expected.add(".".join(["tree", *map(str, path)]))
    assert set(keys(model)) == expected


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_whole_and_apart(duplicate):
    model, x = Net().to(DEVICE), randn(3, 2)
    other = duplicate(model)
    assert torch.equal(other(x), model(x)) and not set(other.parameters()) & set(model.parameters())
    other.skips.append(layer())
    assert len(keys(other)) == len(keys(model)) + 1


def test_a_shallow_copy_does_not_break_its_original():
    model = Holder()
    copy.copy(model).outputs = []
    assert model(1) == ((1,), {})


@pytest.mark.parametrize("duplicate", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_walking_a_copy_or_a_replica_leaves_the_original_its_layers(duplicate):
    model = Holder(later=[])
    other = duplicate(model)
    model.later.append(layer())
    keys(other)
    assert keys(model) == ["later.0"]


def closable():
    return nn.Sequential(layer(), torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))).to(DEVICE)


def test_close_frees_memory_that_an_optimiser_refers_to():
    with closable() as model:
        model[1].scratch = {"main": kernels.Workspace()}
        model[1].scratch["main"].reserve(64, torch.device(DEVICE))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(randn(3, 2)).sum().backward()
        optimiser.step()
        tensors = list(model.parameters())
        memory = [StorageWeakRef(x.untyped_storage()) for x in (*tensors, *model.buffers(), *(p.grad for p in tensors))]
    if DEVICE == "cpu":
        gc.collect()  # Triton's interpreter leaves the storages of a launch in a cycle
    assert all(storage.expired() for storage in memory) and model[1].scratch["main"].nbytes == 0
    assert all(x.numel() == 0 and x.grad is None for x in tensors)
    assert optimiser.state[model[0].weight]["momentum_buffer"].shape == (2, 2)
    model.close()


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_checkpoint_outlives_close(keep_vars, assigned):
    model = closable()
    state = (closable() if assigned else model).state_dict(keep_vars=keep_vars)
    expected = copy.deepcopy(state)
    model.load_state_dict(state, assign=assigned)
    model.close()
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert not any(x.numel() for x in (*model.parameters(), *model.buffers()))


def test_close_leaves_a_checkpoint_that_was_assigned_to_a_plain_child():
    model, state = nn.Sequential(torch.nn.Linear(2, 2)), dict(torch.nn.Linear(2, 2).named_parameters())
    expected = copy.deepcopy(state)
    model[0].load_state_dict(state, assign=True)
    model.close()
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [nn.Linear, torch.nn.Linear])
@pytest.mark.parametrize("assigned", [False, True])
def test_close_leaves_another_model_the_parameters_that_it_shares(kind, assigned):
    model, other, x = layer().to(DEVICE), nn.Sequential(kind(2, 2, bias=False)), randn(3, 2)
    if assigned:
        other[0].load_state_dict(dict(model.named_parameters()), assign=True)
    else:
        other[0].weight = model.weight
    weight, expected = model.weight, model.weight.detach().clone()
    other(x).sum().backward()
    pending = other(x).sum()
    model.close()
    pending.backward()
    assert model.weight.numel() == 0 and torch.equal(other.state_dict()["0.weight"], expected)
    torch.testing.assert_close(weight.grad, 2 * x.sum(0).expand(2, 2))
    other.close()
    assert weight.numel() == 0


def test_close_frees_parameters_that_only_the_model_shares():
    model = Holder(first=layer(), second=layer(), scales={"a": parameter()})
    model.second.weight = model.first.weight
    tensors = list(model.parameters())
    model.close()
    assert [x.numel() for x in tensors] == [0, 0]


def test_close_leaves_the_callers_tensor_that_is_a_buffer():
    weight = torch.ones(3)
    nn.CrossEntropyLoss(weight).close()
    assert weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "use", [keys, copy.deepcopy, pickle.dumps, lambda model: model.load_state_dict({}, strict=False)]
)
def test_a_closed_model_cannot_be_saved_or_loaded(use):
    model = closable()
    model.close()
    for closed in (model, model[1][1], torch.nn.Sequential(model[0])):
        with pytest.raises(RuntimeError, match="is closed"):
            use(closed)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [nn.Linear, torch.nn.Linear])
def test_a_pending_backward_pass_raises(kind, frozen):
    with nn.Sequential(kind(2, 2, device=DEVICE)).requires_grad_(not frozen) as model:
        y = model(randn(3, 2, grad=frozen))
    with pytest.raises(RuntimeError, match=r"closed model|inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", [nn.Linear, torch.nn.Linear, lambda _, n: nn.LazyLinear(n)])
def test_calling_a_closed_layer_raises(kind):
    shared = kind(2, 2)
    model, other = nn.Sequential(shared), nn.Sequential(shared, nn.ReLU())
    model.close()
    for closed in (model, shared, other):
        with pytest.raises(RuntimeError, match="is closed"):
            closed(randn(3, 2))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_views_and_sparse_buffers_close():
    model, base = Holder(), torch.eye(2)
    for name, buffer in {"row": base[0], "coo": base.to_sparse(), "csr": base.to_sparse_csr()}.items():
        model.register_buffer(name, buffer)
    model.close()
    assert not any(x.numel() for x in model.buffers()) and torch.equal(base, torch.eye(2))


def test_a_model_made_in_inference_mode_closes():
    with torch.inference_mode():
        model = closable()
    model.close()
    assert not any(x.numel() for x in (*model.parameters(), *model.buffers()))


def test_deleting_a_model_frees_it_without_the_garbage_collector():
    model = Holder(net=Net(), mlp=nn.Residual(layer(), nn.GELU(), layer())).to(DEVICE)
    for _ in range(3):  # run, recorded and replayed
        model.mlp(model.net(randn(3, 2))).sum().backward()
    model.net.skips.clear()
    references = [weakref.ref(x) for x in (model, *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_walk_visits_each_of_many_nested_lists_once():
    class Counted(nn.Module):
        visits = 0

        def named_modules(self, *args, **kwargs):
            self.visits += 1
            return super().named_modules(*args, **kwargs)

    model = leaf = Counted()
    for _ in range(4):
        model = Holder(layers=[model])
    list(model.parameters())
    assert leaf.visits == 1


def test_a_list_needs_no_call_of_the_base_s_init():
    class Sizes(nn.Module):
        def __init__(self):
            self.sizes = [4, 4]

    assert Sizes().sizes == [4, 4]


def test_a_watched_list_keeps_no_replaced_parameter_alive():
    model = nn.Module()
    model.weight = nn.Parameter(torch.ones(2))
    model.decayed = [model.weight]
    old = weakref.ref(model.weight)
    model.weight = model.decayed[0] = nn.Parameter(torch.zeros(2))
    assert old() is None


def test_a_mixed_list_prints_each_layer_once_and_a_deque_extends_by_itself():
    model = nn.Module()
    model.mixed, model.last = [nn.ReLU(), 3], deque([nn.Tanh(), nn.Sigmoid()], maxlen=3)
    assert repr(model).count("ReLU") == 1
    model.last.extend(model.last)
    assert [type(layer) for layer in model.last] == [nn.Sigmoid, nn.Tanh, nn.Sigmoid]
