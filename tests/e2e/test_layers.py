"""The crates depend on each other only in the order in which the architecture page lists them."""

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
