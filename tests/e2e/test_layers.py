"""Imports point one way: between the crates, and between the parts of the shim."""

import re
import tomllib

from tools.devkit.product import ROOT

TABLE = (
    (ROOT / "docs/internals/architecture.md")
    .read_text()
    .partition("| --- |")[2]
    .partition("\n\n")[0]
)
LAYERS = re.findall(r"`src/(\w+)`", TABLE)


def test_the_page_lists_every_crate():
    assert sorted(LAYERS) == sorted(folder.name for folder in (ROOT / "src").iterdir())


def test_each_crate_depends_only_on_those_above_it():
    for place, crate in enumerate(LAYERS):
        needs = tomllib.loads((ROOT / f"src/{crate}/Cargo.toml").read_text())["dependencies"]
        own = {name.removeprefix("gpuckpt-") for name in needs if name.startswith("gpuckpt-")}
        assert own <= set(LAYERS[:place]), crate


def imported_modules(source):
    """The first name of each path that starts at `crate::`."""
    names = set(re.findall(r"\bcrate::(\w+)", source))
    for tree in re.findall(r"\buse crate::\{([^;]*)\};", source):
        while "{" in tree:
            tree = re.sub(r"\{[^{}]*\}", "", tree)
        names |= set(re.findall(r"(?:^|,)\s*(\w+)", tree))
    return names


def test_nested_imports_count_by_their_first_name():
    source = "use crate::{a::{b, c::{self, D}}, e};\nuse crate::f::g;"
    assert imported_modules(source) == {"a", "e", "f"}


def test_each_part_of_the_shim_imports_only_from_the_groups_above_it():
    shim, above = ROOT / "src/shim/src", set()
    for group in (shim / "lib.rs").read_text().split("\n\n"):
        modules = re.findall(r"^mod (\w+);", group, re.M)
        for module in modules:
            for file in (*shim.glob(f"{module}.rs"), *shim.glob(f"{module}/**/*.rs")):
                assert imported_modules(file.read_text()) <= above | {module}, file
        above.update(modules)
    assert above == {path.stem for path in shim.iterdir()} - {"lib"}
