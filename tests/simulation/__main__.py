import argparse
from collections import Counter

from tests.simulation.world import World

if __name__ == "__main__":
    parser = argparse.ArgumentParser("make simulate ARGS=...")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--steps", type=int, default=5000)
    options, counts = parser.parse_args(), Counter()
    for seed in range(options.first, options.first + options.seeds):
        print(f"seed {seed}", end="\r", flush=True)
        counts += World(seed).run(options.steps).counts
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
