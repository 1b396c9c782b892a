"""The options that tests set reach the compiler, and no cached plan bypasses them."""

from dataclasses import replace

import numpy as np
import pytest

import besra
from besra.compiler import pipeline
from besra.compiler.options import CompileOptions
from besra.devices import open_device
from tests.support.engine import TEST_OPTIONS, set_default_options


def test_plans_are_cached_separately_for_each_set_of_default_options(tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    (path := tmp_path / "relu.prototxt").write_text("""
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 4 } } }
        layer { name: "y" type: "ReLU" bottom: "x" top: "y" }
    """)
    compiled, create_backend = [], pipeline.create_backend
    monkeypatch.setattr(pipeline, "create_backend", lambda *x: compiled.append(x[1]) or create_backend(*x))
    variations = [None, TEST_OPTIONS, replace(TEST_OPTIONS, skip_rows=False)]
    for options in variations * 2:
        with pytest.MonkeyPatch.context() as patch:
            if options:
                set_default_options(patch, options)
            besra.load(path).run({"x": np.ones((1, 4), np.float32)})
    assert compiled == [CompileOptions(), *variations[1:]]


def test_the_test_cost_model_also_applies_to_the_options_of_ops(poisoned_memory):
    backend = pipeline.create_backend(open_device("cpu"), CompileOptions(flush_denormals=False))
    assert backend.options == replace(TEST_OPTIONS, flush_denormals=False)
