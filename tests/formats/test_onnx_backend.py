"""The onnx package's node tests for every supported operator, and the table of results in the docs.

`python -m tests.formats.test_onnx_backend` writes the table into docs/onnx.md.
"""

import re
import tempfile
import textwrap
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import besra
from besra.formats.onnx import OPERATORS
from tests import ROOT_DIRECTORY

DOCS_PAGE = ROOT_DIRECTORY / "docs" / "onnx.md"
TABLE = re.compile(r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)")


@cache
def load_node_tests():
    """Return the single-node tests. The others repeat them, expanded into simpler operators."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Generating their data divides by zero on purpose.
        tests = load_model_tests(kind="node")
    return [test for test in tests if len(test.model.graph.node) == 1 and "_expanded" not in test.name]


def to_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_node_test(test, directory, feed_count):
    """Feed the first `feed_count` inputs. The rest, and empty ones, become initializers."""
    model, inputs = onnx.ModelProto(), {}
    model.CopyFrom(test.model)
    for index, (value, array) in enumerate(
        zip(model.graph.input, map(to_array, test.data_sets[0][0]), strict=True)
    ):
        if not isinstance(array, np.ndarray | np.generic) or (index < feed_count and array.size):
            inputs[value.name] = array
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    onnx.save(model, path := directory / "model.onnx")
    return besra.load(path, threads=1).run(inputs)


def run_with_fallback(test, directory):
    """Run a test. If it feeds shapes or axes, retry with those as constants, as exporters write them."""
    try:
        return run_node_test(test, directory, feed_count=len(test.model.graph.input))
    except besra.Error as error:
        if not re.search("depends on the data|is computed", str(error)):
            raise
    return run_node_test(
        test,
        directory,
        feed_count=0 if test.model.graph.node[0].op_type in ("Range", "ConstantOfShape") else 1,
    )


def assert_outputs_match(test, actual):
    for value, expected in zip(test.model.graph.output, map(to_array, test.data_sets[0][1]), strict=True):
        np.testing.assert_allclose(
            actual[value.name], expected, test.rtol, test.atol, err_msg=test.name, strict=True
        )


@cache
def count_outcomes(operator):
    """Count the tests that pass and those that are rejected. Raise on a wrong result or any other error."""
    counts = Counter(passed=0, rejected=0)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BESRA_CACHE_DIR", directory)  # Thousands of shared entries would slow later tests.
        for test in load_node_tests():
            if test.model.graph.node[0].op_type == operator:
                try:
                    assert_outputs_match(test, run_with_fallback(test, Path(directory)))
                    counts["passed"] += 1
                except besra.Error:
                    counts["rejected"] += 1
    return counts


def format_table():
    counts = {name: count_outcomes(name) for name in sorted(OPERATORS) if count_outcomes(name).total()}
    total = sum(counts.values(), Counter())
    cells = [f"{name} | {count['passed']} of {count.total()}" for name, count in counts.items()]
    lines = [
        f"Of the {total.total()} node tests that onnx {onnx.__version__} has for these operators, "
        f"{total['passed']} pass and {total['rejected']} are rejected.",
        "",
        "| Operator | Pass " * 3 + "|",
        "|---" * 6 + "|",
        *(f"| {' | '.join(cells[start : start + 3])} |" for start in range(0, len(cells), 3)),
        "",
        textwrap.fill(f"These have no node tests: {', '.join(sorted(OPERATORS.keys() - counts))}.", 120),
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("operator", [name for name in sorted(OPERATORS) if "." not in name])
def test_node_tests_pass_or_are_rejected(operator):
    counts = count_outcomes(operator)
    assert counts["passed"] or not counts["rejected"]


def test_docs_table_is_current():
    documented = TABLE.search(DOCS_PAGE.read_text("utf-8"))[0]
    if f"onnx {onnx.__version__} " not in documented:
        pytest.skip("the table counts the tests of another version of onnx")
    assert documented == format_table()


if __name__ == "__main__":
    DOCS_PAGE.write_text(TABLE.sub(format_table(), DOCS_PAGE.read_text("utf-8")), "utf-8")
