"""Prints the licences of everything that is linked into the program.

That is each crate with the C libraries that it bundles, Rust's standard library and, if Zig is installed
beside this Python, the C++ runtime that Zig links in. A text that several share is printed once.
"""

import html
import importlib.util
import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
# By crate, the licences of bundled libraries that the crate itself leaves out.
SUPPLEMENTS = Path(__file__).with_name("licences")
LICENCE_NAME = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
SOURCE_ENDINGS = {".rs", ".c", ".h", ".py", ".sh", ".toml", ".json", ".yml"}


@dataclass
class Component:
    name: str
    terms: str
    # The text of each licence file, by its path.
    texts: dict[str, str]


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True, check=True).stdout


def licence_texts(folder: Path) -> dict[str, str]:
    """The files that are named as licences are, or lie in a folder that is."""
    texts = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        is_named = any(LICENCE_NAME.match(name) for name in relative.parts[-2:])
        if is_named and path.is_file() and path.suffix not in SOURCE_ENDINGS:
            texts[str(relative)] = path.read_text(encoding="utf-8", errors="replace").strip()
    return texts


def crates() -> Iterator[Component]:
    tree = output_of("cargo", "tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none", "--format={p}")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    host = output_of("rustc", "--print=host-tuple").strip()
    metadata = json.loads(output_of("cargo", "metadata", "--locked", "--format-version=1", "--filter-platform", host))
    for package in metadata["packages"]:
        name = f"{package['name']} v{package['version']}"
        if name not in linked or package["name"] == "slicefs":
            continue
        texts = licence_texts(Path(package["manifest_path"]).parent) | licence_texts(SUPPLEMENTS / package["name"])
        if not package["license"] and not texts:
            raise SystemExit(f"{name} states no licence, so it cannot be passed on")
        terms = package["license"] or "see its text"
        if not texts:
            authors = ", ".join(package["authors"]) or "its authors"
            terms += f". By {authors}. The crate holds no text; see {package['repository']}"
        yield Component(name, terms, texts)


def standard_library() -> Component:
    page = Path(output_of("rustc", "--print=sysroot").strip(), "share/doc/rust/COPYRIGHT-library.html")
    if not page.exists():
        raise SystemExit(f"{page} is missing; build with a Rust that rustup has installed")
    text = html.unescape(re.sub(r"<[^>]*>", "", page.read_text(encoding="utf-8")))
    text = re.sub(r"\n\s*\n", "\n\n", text).strip()
    return Component("Rust's standard library", "MIT OR Apache-2.0, with the parts that its text names", {"": text})


def zig_runtime() -> Iterator[Component]:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        return
    folder = Path(spec.origin).parent
    yield Component("Zig's compiler runtime", "MIT", {"": (folder / "LICENSE").read_text(encoding="utf-8").strip()})
    for name in ["libcxx", "libcxxabi", "libunwind"]:
        yield Component(f"LLVM's {name}", "Apache-2.0 WITH LLVM-exception", licence_texts(folder / "lib" / name))


def main() -> None:
    print("The slicefs program contains the work of others, under the terms below.")
    print("These are their licences. None of them is a licence for slicefs itself.")
    print("Every licence file of a library is here, even one for tools of its own that slicefs does not contain.\n")
    users = defaultdict(list)
    for component in [*crates(), standard_library(), *zig_runtime()]:
        print(f"{component.name}: {component.terms}")
        for path, text in component.texts.items():
            users[text].append(f"{component.name} {path}".strip())
    for text, names in users.items():
        print("", "=" * 100, *names, "-" * 100, text, sep="\n")


if __name__ == "__main__":
    main()
