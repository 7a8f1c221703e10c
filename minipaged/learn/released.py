"""`learn.lesson`, for notebooks that were copied from the first release.

They depend on the exact signatures of what its lessons built. So that code is frozen in
`lessons/released/`, and today's lessons, which use `Course.lesson`, are free to differ.
"""

import functools
import sys
from types import ModuleType

from minipaged import checks
from minipaged.learn.lesson_files import LESSONS


@functools.cache
def lesson(number: int, tag: str = "build") -> ModuleType:
    checks.one_of("tag", tag, ["build"])
    path = LESSONS / "released" / f"lesson_{number}.py"
    if not path.is_file():
        raise ValueError(f"There is no lesson {number} in the first release. See `learn.Course`.")
    module = sys.modules[f"lesson_{number}_{tag}"] = ModuleType(f"lesson_{number}_{tag}")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
