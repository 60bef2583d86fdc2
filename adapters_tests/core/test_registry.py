import abc

import pytest

import adapters


class Holder(adapters.Adapter):
    init = apply = None

    def __init__(self, inner):
        self.inner = inner


def serve(module_type):
    return adapters.register_adapter(module_type)(type("Served", (Holder,), {}))


def test_the_most_specific_class_wins_in_any_order():
    base = type("Base", (), {})
    middle = type("Middle", (base,), {})
    leaf = type("Leaf", (middle,), {})
    for_middle, for_base = serve(middle), serve(base)
    module = leaf()
    assert type(adapters.adapt(module)) is for_middle
    assert adapters.adapt(module).inner is module
    assert type(adapters.adapt(base())) is for_base


def test_an_abstract_class_serves_what_it_claims():
    abstract, claimed = abc.ABCMeta("Abstract", (), {}), type("Claimed", (), {"__call__": id})
    abstract.register(claimed)
    served = serve(abstract)
    assert type(adapters.adapt(claimed())) is served


def test_an_adapter_is_returned_as_it_is():
    adapter = adapters.adapt(lambda x: x)
    assert adapters.adapt(adapter) is adapter


def test_wrong_objects_are_told_the_fix():
    class Net:
        pass

    with pytest.raises(TypeError, match=r"Write Net\(\.\.\.\)"):
        adapters.adapt(Net)
    with pytest.raises(TypeError, match=r"register_adapter\(Net\)"):
        adapters.adapt(Net())
    with pytest.raises(TypeError, match="takes the class of the modules"):
        adapters.register_adapter(Net())
