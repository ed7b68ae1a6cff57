"""Checks the layers of docs/architecture.md: no import from the same row or above, and no circle.

Every path that starts with `crate`, `super` or a child module counts, in a `use` or anywhere else.
A name that is re-exported counts for the file that defines it. Tests may import anything.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Name = tuple[str, ...]


def rows() -> dict[str, int]:
    """Each folder's row in the table, counted from the top."""
    layers = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", layers, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def modules() -> dict[Name, str]:
    """The code of each module, without comments, strings and tests."""
    found = {}
    for file in (ROOT / "src").rglob("*.rs"):
        parts = file.relative_to(ROOT / "src").with_suffix("").parts
        if "tests" not in parts:
            code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            code = re.sub(r"""//.*|'"'|"(?:\\[\s\S]|[^"\\])*\"""", "", code)
            found[tuple(part for part in parts if part not in ("mod", "lib"))] = code
    return found


def expand(tree: str) -> Iterator[Name]:
    """`a::{b, c::{d as e}}` gives `a::b` and `a::c::d`."""
    open_groups: list[Name] = [()]
    path: Name = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r"\sas \w+", "", tree)) + [","]:
        if token == "{":
            open_groups.append(open_groups[-1] + path)
        elif token not in ",}":
            path += (token,)
            continue
        elif path:
            yield open_groups[-1] + path
        if token == "}":
            open_groups.pop()
        path = ()


def absolute(module: Name, path: Name) -> Name:
    """Another crate's path leads to `module` itself."""
    if path[0] == "crate":
        return path[1:]
    return absolute(module[:-1], path[1:]) if path[0] == "super" else module + path


def definer(path: Name, code: dict[Name, str]) -> Name:
    """The module that defines what the path names."""
    for module, text in code.items():
        if len(path) == 1 and f"#[macro_export]\nmacro_rules! {path[0]} " in text:
            return module
    module = max((path[:end] for end in range(len(path) + 1) if path[:end] in code), key=len)
    for tree in re.findall(r"^pub(?:\(\w+\))? use ([^;]+);", code[module], re.MULTILINE):
        for export in expand(tree):
            if path[len(module) :][:1] == export[-1:] and absolute(module, export) != path:
                return definer(absolute(module, export), code)
    return module


def imports(module: Name, code: dict[Name, str]) -> set[Name]:
    text = re.sub(r"^pub(?:\(\w+\))? use [^;]+;", "", code[module], flags=re.MULTILINE)
    # `$crate` is expanded in the user's program.
    trees = re.findall(r"\buse ([^$;]+);", text)
    trees += re.findall(r"(?<![\w$:])\w+(?:::\w+)+", re.sub(r"\buse [^;]+;", "", text))
    paths = (absolute(module, path) for tree in trees for path in expand(tree))
    return {definer(path, code) for path in paths} - {module}


def faults() -> Iterator[str]:
    code, row = modules(), rows()
    graph = {module: imports(module, code) for module in code if module}
    for module, targets in sorted(graph.items()):
        if module[0] not in row:
            yield f"{module[0]} is in no layer"
            continue
        for target in sorted(targets):
            folder = target[0] if target else "lib"
            if folder != module[0] and row.get(folder, -1) <= row[module[0]]:
                yield f"{'::'.join(module)} imports {'::'.join(target) or folder}, not below it"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "a circle: " + " -> ".join("::".join(module) for module in error.args[1][::-1])


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
