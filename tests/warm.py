"""Imported once by the process that every test's ranks are forked from, so that no rank waits for an import."""

import gc
import importlib
import pkgutil

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import minilm
import tests.helpers  # noqa: F401

for module in pkgutil.walk_packages(minilm.__path__, "minilm."):
    importlib.import_module(module.name)

minilm.tools.plots.save_loss = lambda *_: None  # as in conftest.py

gc.freeze()  # or each rank's first collection would copy all of this memory
