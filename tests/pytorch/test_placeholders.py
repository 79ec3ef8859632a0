"""What libraries name at import exists, and raises if it is really used."""

import importlib

import pytest

import jitloom.torch as torch
from jitloom.torch._compat.placeholders import PLACEHOLDERS


@pytest.mark.parametrize("path", PLACEHOLDERS)
def test_a_row_imports_and_refuses_to_be_used(path):
    module = importlib.import_module(f"jitloom.torch.{path}".rstrip("."))
    for word in PLACEHOLDERS[path].split():
        name, _, member = word.strip("@()?").partition("=")[0].partition(".")
        found = getattr(module, name)
        assert found is getattr(module, name)
        if word.startswith("@"):
            assert (found("key") if word.endswith("()") else found)(len) is len
        elif word.endswith("?"):
            assert found() is False
        elif "=" in word:
            assert word == f"{name}={found!r}"
        elif name.endswith(("Error", "Exception", "Warning")):
            assert issubclass(found, Exception)
        else:
            with pytest.raises(NotImplementedError, match=f"does not have torch.*{word} yet"):
                getattr(found, member)() if member else found()


def test_a_class_serves_in_annotations_and_as_a_base_but_has_no_instances():
    class Tracer(torch.fx.Tracer):
        def __init__(self):
            self.depth = 0

    assert not isinstance(3, torch.SymInt | torch.fx.Proxy | None)
    with pytest.raises(NotImplementedError, match=r"torch\.fx\.Tracer"):
        Tracer()


def test_other_names_of_such_a_module_stay_absent():
    with pytest.raises(AttributeError, match=r"does not have torch\.distributed\.fsdp\.nothing"):
        _ = torch.distributed.fsdp.nothing
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("jitloom.torch.distributed.fsdp.nothing")
