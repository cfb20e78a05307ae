"""Writes a program out as one script, with just the definitions and imports that it uses."""

import ast
import functools
import inspect
import threading
from pathlib import Path

from generated import patterns
from generated.programs import SHORT_PAUSES_S

_parsing = threading.Lock()  # ast.parse is not thread-safe in early releases of Python 3.11


def source_of(program):
    with _parsing:
        return _source_of(program)


def _source_of(program):
    constants = {"NAME": program.name, **program.constants}
    main = _main(program)
    imports, definitions = _library()
    used = _used_by(main, definitions)
    header = f'"""Seed {program.seed} on {program.backend}, for {program.size} ranks."""'
    settings = "\n".join(f"{name} = {_literal(value)}" for name, value in constants.items())
    parts = [
        "\n\n".join([header, "\n".join(sorted({imports[n] for n in used & set(imports)}))]),
        settings,
        *(text for name, text in definitions.items() if name in used),
        main,
        "main()",
    ]
    return "\n\n\n".join(parts) + "\n"


def _main(program):
    lines = ["rank, size = start()"]
    for step in program.steps:
        lines += _step(step)
    lines += ["meet()"] * (not any(step.pattern.is_last for step in program.steps))
    lines.append("dist.destroy_process_group()")
    return "\n    ".join(["def main():", *lines])


def _step(step):
    arguments = {name: _literal(value) for name, value in step.arguments.items()}
    if step.rehearsals and "seconds" in arguments:
        arguments["seconds"] = f"{SHORT_PAUSES_S[0]} if left else {arguments['seconds']}"
    given = "".join(f", {name}={value}" for name, value in arguments.items())
    lines = ["meet()"] * step.meets_first
    lines.append(f'show("{step.pattern.name}", {step.pattern.name}(rank, size{given}))')
    if not step.rehearsals:
        return lines
    return [f"for left in range({step.rehearsals}, -1, -1):", *(f"    {line}" for line in lines)]


def _literal(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return value.__name__ if inspect.isfunction(value) else repr(value)


def _used_by(text, definitions):
    used, unread = set(), [text]
    while unread:
        names = _names_in(unread.pop()) - used
        used |= names
        unread += [definitions[name] for name in names if name in definitions]
    return used


@functools.cache
def _names_in(text):
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


@functools.cache
def _library():
    """Return the patterns' import statements and their definitions, by the name that each binds."""
    imports, definitions = {}, {}
    for path in sorted(Path(patterns.__file__).parent.glob("*.py")):
        text = path.read_text()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                assert node.name not in definitions, f"{node.name} is defined twice"
                definitions[node.name] = ast.get_source_segment(text, node)  # less its decorator
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    imports[alias.asname or alias.name] = f"import {ast.unparse(alias)}"
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("generated"):
                for alias in node.names:
                    statement = f"from {node.module} import {ast.unparse(alias)}"
                    imports[alias.asname or alias.name] = statement
    return imports, definitions
