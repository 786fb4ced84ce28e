"""Wrappers look like what they wrap, and come off again."""

import functools
import inspect
import types

import pytest

from zero3_shim.compat.sites import Site
from zero3_shim.interpose import Registry, is_wrapper


def greeter():
    class Greeter:
        def greet(self, name, punctuation="!"):
            return name + punctuation

        @classmethod
        def kind(cls):
            return cls.__name__

    return Greeter


def shout(stock, *args, **kwargs):
    return stock(*args, **kwargs).upper()


def site(name):
    return Site("in a test", name, "to see")


@pytest.mark.parametrize("on_class", [True, False])
def test_a_wrapped_method_is_a_method(on_class):
    instance, wraps = greeter()(), Registry()
    owner = type(instance) if on_class else instance
    before, signature = dict(vars(owner)), inspect.signature(instance.greet)
    wraps.wrap(owner, site("greet"), shout)
    assert instance.greet("a") == instance.greet.__func__(instance, "a") == "A!"
    assert inspect.ismethod(instance.greet) and instance.greet.__self__ is instance
    assert inspect.signature(instance.greet) == signature
    assert "Greeter.greet" in str(instance.greet.__func__)
    wraps.close()
    assert dict(vars(owner)) == before and not wraps.sites


def test_a_wrapped_class_method_still_gets_the_subclass():
    base = greeter()
    Registry().wrap(base, site("kind"), shout)
    assert type("Child", (base,), {}).kind() == "CHILD"


def test_undoing_leaves_a_later_wrapper_in_place():
    module, wraps = types.SimpleNamespace(name=lambda: "a"), Registry()
    wraps.wrap(module, site("name"), shout)
    ours = module.name
    module.name = functools.wraps(ours)(lambda: ours() + "b")
    assert module.name() == "Ab" and not is_wrapper(module.name)
    wraps.close()
    assert module.name() == "ab"
