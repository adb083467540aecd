"""Lets a long run be stopped and resumed: `pytest -p progress --progress FILE`.

Each test's outcome is added to the file as it ends, so a run that is killed still leaves its failures and its count of
cases. A later run skips the tests that passed. `python tests/progress.py FILE` sums the file up.
"""

import json
import sys
from pathlib import Path

import pytest

cases_checked = 0  # `ops/table.py` adds to it


def read(path):
    """Returns the latest record of each test."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


def pytest_addoption(parser):
    parser.addoption("--progress", type=Path, required=True, help="the file of outcomes")


def pytest_collection_modifyitems(config, items):
    passed = {test for test, record in read(config.option.progress).items() if not record["failure"]}
    items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    global cases_checked
    report = yield
    if report.failed or (report.when == "call" and report.passed):
        record = {"test": item.nodeid, "cases": cases_checked, "seconds": round(report.duration, 1)}
        with item.config.option.progress.open("a") as file:
            file.write(json.dumps(record | {"failure": report.longreprtext}) + "\n")
    cases_checked = 0
    return report


if __name__ == "__main__":
    records = read(Path(sys.argv[1])).values()
    failed = [record for record in records if record["failure"]]
    for record in failed:
        print(f"==== {record['test']}\n{record['failure']}\n")
    print(f"{len(records)} tests ran, with {sum(r['cases'] for r in records)} cases of tables. {len(failed)} failed.")
