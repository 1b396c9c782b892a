"""Conventions of the code base that import-linter and ruff cannot check."""

import ast
import re
from collections import defaultdict

import pytest

from tests import ROOT_DIRECTORY

PACKAGE_DIRECTORY = ROOT_DIRECTORY / "src/besra"


def iterate_nodes(directory, node_type):
    for path in sorted(directory.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, node_type):
                yield path.relative_to(ROOT_DIRECTORY).as_posix(), node


def test_each_class_name_is_defined_once():
    """Two classes of `besra.cv.dnn` are exempt, since their names are OpenCV's."""
    paths = defaultdict(list)
    for path, node in iterate_nodes(PACKAGE_DIRECTORY, ast.ClassDef):
        if not (path.startswith("src/besra/cv/dnn/") and node.name in ("Layer", "Model")):
            paths[node.name.lstrip("_")].append(path)
    assert {name: definitions for name, definitions in paths.items() if len(definitions) > 1} == {}


@pytest.mark.parametrize("directory", ["tests", "benchmarks"])
def test_no_test_module_is_imported(directory):
    imports = iterate_nodes(ROOT_DIRECTORY / directory, ast.Import | ast.ImportFrom)
    assert [path for path, node in imports if re.search(r"\btest_", ast.unparse(node))] == []


@pytest.mark.parametrize("page", ["architecture.md", "extending.md", "testing.md"])
def test_paths_in_the_contributor_docs_exist(page):
    text = (ROOT_DIRECTORY / "docs" / page).read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert paths
    assert [x for x in paths if not ((PACKAGE_DIRECTORY / x).exists() or (ROOT_DIRECTORY / x).exists())] == []
