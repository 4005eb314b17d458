"""Runs the tests that are installed with SciPy, with our classes in place of its own."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "from-scipy.md").read_text(encoding="utf-8")
RUN = """
import sys, pytest, scipy.spatial, kdstore.scipy
scipy.spatial.KDTree, scipy.spatial.cKDTree = kdstore.scipy.KDTree, kdstore.scipy.cKDTree
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_scipys_tests_pass_but_for_those_of_its_nodes_that_the_docs_name(tmp_path):
    suite = Path(importlib.util.find_spec("scipy.spatial").origin).parent / "tests" / "test_kdtree.py"
    if not suite.exists():
        pytest.skip("this SciPy was installed without its tests")
    report, settings = tmp_path / "report.xml", tmp_path / "pytest.ini"
    settings.write_text("[pytest]\n")
    options = ["-q", "--noconftest", "-c", settings, "--rootdir", tmp_path, "-m", "not slow and not xslow"]
    command = [sys.executable, "-c", RUN, suite, *options, "--tb=short", "--disable-warnings", "--junitxml", report]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert report.exists(), result.stdout + result.stderr
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = {case.get("name").partition("[")[0] for case in cases if {"failure", "error"} & {own.tag for own in case}}
    assert failed == set(re.findall(r"(?m)^\| `(test_\w+)` \|", PAGE)), result.stdout
    assert len(cases) > 150
