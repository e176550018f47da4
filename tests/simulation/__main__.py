"""python -m tests.simulation [FIRST [LAST]]: runs those seeds. One seed alone replays with its log."""

import logging
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.scenario import Scenario


def failure_of(seed):
    try:
        Scenario(seed).run()
    except Exception as error:
        return f"seed {seed}: {error!r}"
    return None


def replay(seed):
    scenario = Scenario(seed)
    start = scenario.world.now
    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda record: setattr(record, "clock", scenario.world.now - start) or True)
    logging.basicConfig(level=logging.INFO, format="%(clock)8.2f %(name)s: %(message)s", handlers=[handler])
    scenario.run()


def main(first=0, last=None):
    if last is None and len(sys.argv) > 1:
        return replay(first)
    logging.disable()
    seeds = range(first, 10_000 if last is None else last + 1)
    failed = 0
    with ProcessPoolExecutor(initializer=logging.disable) as pool:
        for failure in filter(None, pool.map(failure_of, seeds, chunksize=10)):
            print(failure, flush=True)
            failed += 1
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
