"""Names that earlier releases had, and where they are now. The engine itself uses none."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED_MODULES = {
    "minipaged.devices": "minipaged.runner.devices",
    "minipaged.events": "minipaged.engine.events",
    "minipaged.llm": "minipaged.api.llm",
    "minipaged.scheduler": "minipaged.engine.scheduler",
    "minipaged.serve.async_llm": "minipaged.api.async_llm",
}
# Targets of `learn.show_source`, which parses a file and so cannot follow an import.
MOVED_SOURCES = {
    "minipaged.scheduler:Scheduler": "minipaged.engine.scheduler:Scheduler",
    "minipaged.serve.admission:Room": "minipaged.api.admission:AdmissionControl",
}


class MovedModuleFinder:
    """An import hook, so that an old name needs no file of its own."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # `import` returns whatever it finds in `sys.modules` afterwards.
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


def install() -> None:
    sys.meta_path.append(MovedModuleFinder())
