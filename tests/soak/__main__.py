import argparse
import sys
import tempfile
from pathlib import Path

from tests.soak.run import Soak

if __name__ == "__main__":
    parser = argparse.ArgumentParser("make soak ARGS=...")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--instances", type=int, default=1, help="more than one needs redis-server")
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), **vars(parser.parse_args())).run()
    for name, value in [*sorted(soak.counts.items()), *soak.figures.items()]:
        print(f"{name}: {value}")
    print(*soak.problems[:20], f"{len(soak.problems)} problems", sep="\n")
    sys.exit(bool(soak.problems))
