"""The rule for a schema's masks: its tightest relaxation that llguidance compiles."""

import json
import re

from minipaged.sampling import trial
from minipaged.sampling.schemas.logic import TooManyStepsError
from minipaged.sampling.schemas.normal_form import REFERENCE_PREFIX, normal_form
from minipaged.sampling.schemas.relax import Effort, relax
from minipaged.sampling.schemas.validator import validator_for

LONGEST_RULE = 1_000_000  # characters

# Enough to indent. With no bound, a model can write newlines until its tokens run out.
WHITESPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,32}"
# With \u, an extra key could spell a listed one, as "\u0061" spells "a", and so repeat it.
ESCAPES_WITHOUT_U = 'nrbtf\\"'

_CONTROL_CHARACTER = re.compile(r"\\u00[01]|\x7f")
_UNSATISFIABLE_DEFINITION = re.compile(r"Unsatisfiable.*?while processing \S*#/\$defs/(\d+)", re.S)


def rule_for(text: str) -> str:
    validator_for(text)  # refuses a malformed schema
    schema = normal_form(json.loads(text))
    for effort in sorted(Effort, reverse=True):
        try:
            rule, error = _compiled(_as_rule(relax(schema, effort)))
        except (RecursionError, TooManyStepsError):
            error = "it has too many nested alternatives."
        if not error:
            return rule
        if "Unsatisfiable" in error or error.startswith("NoExtension"):
            break  # a looser mask would only lead to answers that fail
    raise ValueError(f"The constraint cannot be enforced: {trial.explain(error)}")


def _as_rule(schema: dict) -> str:
    options = {"whitespace_pattern": WHITESPACE}
    if not _CONTROL_CHARACTER.search(json.dumps(schema, ensure_ascii=False)):  # which needs \u
        options["json_allowed_escapes"] = ESCAPES_WITHOUT_U
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _compiled(rule: str) -> tuple[str, str]:
    """The rule, and llguidance's error."""
    if len(rule) > LONGEST_RULE:
        return rule, "it is too large."
    while True:
        error = trial.error_of(f"start: {rule}")
        # llguidance leaves out an optional part that nothing fits, but not behind a reference.
        found = _UNSATISFIABLE_DEFINITION.search(error)
        if (
            not found
            or (reference := json.dumps({"$ref": REFERENCE_PREFIX + found[1]})) not in rule
        ):
            return rule, error
        rule = rule.replace(reference, "false")
