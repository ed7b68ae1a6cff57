#!/usr/bin/env python3
"""Prints support/library/macros.txt: the macros that the system's headers define under nvcc.

It needs nvcc and g++ on x86-64 Linux. Each line has the headers that define some macros, a tab,
and those macros, with `=` and the value if that is made of numbers. `-` stands for what nvcc
includes by itself, and `20:` comes before what only C++20 has.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

HEADERS = Path(__file__).parent.parent / "src/source/headers.rs"
FOLDERS = [Path("/usr/include"), Path("/usr/include/x86_64-linux-gnu")]
# These tell the toolkit, the processor or the language, which the library answers for itself.
SKIPPED = re.compile(
    r"_*(CUDA|NV|GLIBCXX|glibcxx|PSTL|GCC_|GXX_ABI|cplusplus|x86|amd64|k8|SSE|MMX|FXSR|SEG_"
    r"|code_model|NR_|FLT\d|DEC\d|SIZEOF_FLOAT(80|128))|__cpp_(?!lib_|exceptions|rtti)|SYS_[a-z]"
    r"|__(host|device|global|shared|constant)__"
)
NUMBERS = re.compile(r"([-+*/<>|&~()]|\.?\d[\w.]*)+")


def listed(name: str) -> list[str]:
    found = re.search(rf'const {name}: &str = "([^"]*)"', HEADERS.read_text())
    assert found
    words = found[1].replace("\\", "").split()
    folders = [word for word in words if word in ("sys/*", "arpa/*", "netinet/*")]
    within = [
        str(path.relative_to(root))
        for root in FOLDERS
        for folder in folders
        for path in root.glob(folder + ".h")
    ]
    return [word for word in words if "*" not in word and "intrin" not in word] + within


def macros(header: str, year: int) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "a.cu"

        def preprocess(text: str, *flags: str) -> str:
            source.write_text(f"#include <{header}>\n{text}" if header != "-" else text)
            command = ["nvcc", "-E", f"-std=c++{year}", *flags, str(source)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            return done.stdout if done.returncode == 0 else ""

        defined = re.findall(r"^#define (\w+)(\(?)", preprocess("", "-Xcompiler=-dM"), re.MULTILINE)
        names = {name: bool(call) for name, call in defined if not SKIPPED.match(name)}
        uses = "".join(
            f'"{name}" {name}\n' for name, has_parameters in names.items() if not has_parameters
        )
        text = re.sub(
            r"\n# \d.*\n", "", preprocess('"start"\n' + uses, "-Xcompiler=-P")
        ).rpartition('"start"')[2]
        values = {
            name: value.replace(" ", "")
            for name, value in re.findall(r'^"(\w+)"(.*)', text, re.MULTILINE)
        }
    return {
        f"{name}={values[name]}" if NUMBERS.fullmatch(values.get(name, "")) else name
        for name in names
    }


def main() -> None:
    library = listed("CPP_LIBRARY")
    implied = macros("-", 17)
    definers = defaultdict(list, {macro: ["-"] for macro in implied})
    implied_later = macros("-", 20) - implied
    definers.update({macro: ["20:-"] for macro in implied_later})
    for header in sorted({*listed("C_LIBRARY"), *library, *listed("SYSTEM")}):
        own = macros(header, 17) - implied
        later = macros(header, 20) - implied - implied_later - own if header in library else set()
        for macro in own | later:
            definers[macro].append(header if macro in own else f"20:{header}")
    groups = defaultdict(list)
    for macro, headers in sorted(definers.items()):
        groups[" ".join(headers)].append(macro)
    for names, group in sorted(groups.items()):
        print(f"{names}\t{' '.join(group)}")


main()
