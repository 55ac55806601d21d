"""From a line of text back to a problem."""

import inspect
import re
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments, dtypes, notation
from tapwise.problems.clear import Clear
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter
from tapwise.problems.deform import DeformConv, DeformConvBackward
from tapwise.problems.elementwise import Activate, ActivateBackward, Binary
from tapwise.problems.lrn import Lrn, LrnBackward
from tapwise.problems.problem import Problem
from tapwise.problems.relayout import Relayout

PROBLEM_TYPES: dict[str, type[Problem]] = {
    problem_type.name: problem_type
    for problem_type in (
        Activate,
        ActivateBackward,
        Binary,
        Clear,
        Conv,
        ConvBackwardData,
        ConvBackwardFilter,
        DeformConv,
        DeformConvBackward,
        Lrn,
        LrnBackward,
        Relayout,
    )
}

_LONGEST_LINE = 4000  # characters; also keeps every number within what int() converts


def parse(line: str, *, dtype: str = "float32", device: str = "cpu") -> Problem:
    """The problem whose `str()` is `line`. `dtype` and `device` apply where the line names none."""
    if len(line) > _LONGEST_LINE:
        raise ArgumentError(f"the problem has {len(line)} characters; expected at most {_LONGEST_LINE}")
    name, *words = re.sub(r"\s*([=,])\s*", r"\1", line.lower()).split() or [""]
    problem_type = PROBLEM_TYPES[arguments.one_of("the operator", name, list(PROBLEM_TYPES))]
    parameters = inspect.signature(problem_type.create).parameters

    texts: dict[str, str] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if equals and key in texts:
            raise ArgumentError(f"{key} is given twice; expected it once")
        if equals:
            texts[arguments.one_of(f"a key of {name}", key, list(parameters))] = text
        elif word in dtypes.BY_LOWER_CASE:
            dtype = dtypes.BY_LOWER_CASE[word]
        elif word.startswith(("cpu", "cuda")):
            device = word
        else:
            raise ArgumentError(f"the problem has the word {word!r}; expected a dtype, a device or key=value")

    if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in texts]:
        raise ArgumentError(f"{name} lacks {', '.join(missing)}; expected each as key=value")
    operands = problem_type.inputs + problem_type.outputs
    keywords: dict[str, Any] = {
        key: notation.read_spec(key, text, dtype, device) if key in operands else notation.read_value(text)
        for key, text in texts.items()
    }
    return problem_type.create(**keywords)
