"""Prints pip constraints that hold each dependency at the lowest version that it may have."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())[
        "project"
    ]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in group:
            if bound := re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement):
                print(f"{bound[1]}=={bound[2]}")
