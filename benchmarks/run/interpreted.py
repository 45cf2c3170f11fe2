"""Running a job in a new Python that interprets kernels, for a caller who has imported Triton without that.

`multiprocessing` would run the caller's script a second time.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tilewise.benchmarks.report.results import BenchmarkError

Result = TypeVar("Result")


def interpreted(job: Callable[[], Result]) -> Result:
    """The job and its result are pickled."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"import sys; from {__name__} import serve; serve(sys.argv[1])"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job")
        file.write_bytes(pickle.dumps(job))
        subprocess.run([sys.executable, "-P", "-c", code, file], env=environment, check=True)
        answer = pickle.loads(file.read_bytes())
    if isinstance(answer, Exception):
        raise answer
    return answer


def serve(name: str) -> None:
    file = Path(name)
    try:
        answer = pickle.loads(file.read_bytes())()
    except (BenchmarkError, OSError) as error:
        answer = error
    file.write_bytes(pickle.dumps(answer))
