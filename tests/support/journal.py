"""What became of each test of `make gpu`. It is written as the tests run, so that a later run can go on from it."""

import json
import re
from collections import Counter
from pathlib import Path

FAULTS = ("failed", "hung", "crashed", "faulted the GPU")
UNFINISHED = ("waiting", "started")


def every_kernel():
    """The names of the kernels in the source, as `helpers.names` gives them."""
    sources = (path.read_text() for path in (Path(__file__).parents[2] / "kernels").rglob("*.py"))
    return {name for source in sources for name in re.findall(r"^def (\w+)_kernel\(", source, re.MULTILINE)}


class Journal:
    """A file of JSON lines, to which several processes append. A test's later lines update its earlier ones."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, test, **facts):
        with self.path.open("ab", buffering=0) as file:  # one write, so that lines do not mix
            file.write(json.dumps({"test": test, **facts}).encode() + b"\n")

    def read(self):
        """For each test its `status`, whether it is `core`, and the `kernels` of its checked launches."""
        tests = {}
        text = self.path.read_text() if self.path.exists() else ""
        for line in text.split("\n")[:-1]:  # the last may be half written
            facts = json.loads(line)
            tests.setdefault(facts.pop("test"), {"core": False, "kernels": []}).update(facts)
        return tests

    def reached(self):
        """The kernels that a test has run and found right."""
        return {name for test in self.read().values() if test["status"] == "passed" for name in test["kernels"]}

    def problems(self):
        """What keeps the run from passing, in words."""
        tests = self.read().values()
        counts = Counter(test["status"] for test in tests)
        found = [f"{counts[status]} {status}" for status in FAULTS if counts[status]]
        if left := sum(test["core"] and test["status"] in UNFINISHED for test in tests):
            found.append(f"{left} of the core set did not finish")
        return found if tests else ["none ran"]
