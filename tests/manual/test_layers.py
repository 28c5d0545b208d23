"""The code keeps to the layers that docs/architecture.md describes."""

import re

from support.harness import PROJECT

SOURCE = PROJECT / "src"
# Each may import those after it.
LAYERS = ["cli", "library", "fuse", "tree", "ingest", "view", "volume", "format", "image", "storage", "index"]
FORBIDDEN = {"tree": {"ingest"}, "view": {"volume", "format", "storage"}}
# The crates and modules that only one layer may use.
RESERVED = {"clap": "cli", "fuser": "fuse", "object_store": "storage", "reqwest": "storage"}


def code_of(path):
    """Without comments and tests, which may drive one layer through another."""
    if "tests" in path.relative_to(SOURCE).with_suffix("").parts:
        return ""
    code = re.split(r"^#\[cfg\(test\)\]\nmod \w+ \{", path.read_text(), flags=re.MULTILINE)[0]
    return re.sub(r"^\s*//.*", "", code, flags=re.MULTILINE)


def imports_of(path):
    code, parts = code_of(path), path.relative_to(SOURCE).with_suffix("").parts
    to_root = "|".join(["crate::", "(?<!super::)" + "super::" * len(parts)])
    found = set(re.findall(rf"(?:{to_root})(\w+)", code))
    for group in re.findall(rf"(?:{to_root})\{{(.*?)\}};", code, re.DOTALL):
        found |= set(re.findall(r"\w+", group))
    return found


def modules():
    for path in sorted(SOURCE.rglob("*.rs")):
        layer = path.relative_to(SOURCE).with_suffix("").parts[0]
        if layer not in ("lib", "main", "fuzzing"):
            yield path, layer


def test_each_layer_imports_only_those_below_it():
    wrong, seen = [], set()
    for path, layer in modules():
        # What stands beside the layers, such as errors and the memory budget, imports none of them.
        above = set(LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS)
        imports = imports_of(path)
        seen |= {(layer, name) for name in imports}
        wrong += [f"{path.relative_to(SOURCE)}: {name}" for name in imports & (above | FORBIDDEN.get(layer, set()))]
    assert not wrong
    assert {("fuse", "tree"), ("volume", "format"), ("format", "image")} <= seen


def test_flags_the_kernel_and_the_network_each_stay_in_their_layer():
    wrong = [
        f"{path.relative_to(SOURCE)}: {name}"
        for path, layer in modules()
        for name, owner in RESERVED.items()
        if layer != owner and re.search(rf"(?<![\w\"]){name}::", code_of(path))
    ]
    assert not wrong


def test_the_manual_lists_the_same_layers():
    rows = re.findall(r"^\| `(\w+)` \|", (PROJECT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert rows[: len(LAYERS)] == LAYERS
