"""`python -m kills FOLDER COUNT`: kill a writer at random, beside a reader and a second writer.

A program of its own, so that it can fork each victim ready to work. Templates come and go in
numbered batches, of which the victims have the even ones and the second writer the odd ones.
"""

import itertools
import multiprocessing
import random
import sys
import time
from collections import Counter
from contextlib import suppress

from helpers import contents, measures, random_templates

import gpusearch as gs
from gpusearch.gallery.manifest import read_manifest
from gpusearch.gallery.sweeping import leftovers

ANCHORS, BATCH, FORK = random_templates(40), 6, multiprocessing.get_context("fork")
ACTIONS = "enroll", "screen", "delete", "compact", "index", "unindex", "calibrate", "uncalibrate"


def batch(number):
    return random_templates(BATCH, seed=number)


def batches_in(gallery):
    """The numbers of the batches in one generation, each of which must be whole and unchanged."""
    rows = contents(gallery)
    numbers = list(dict.fromkeys(int(row[0][1:].split("-")[0]) for row in rows[len(ANCHORS) :]))
    assert rows == contents(gs.Templates.concatenate([ANCHORS, *map(batch, numbers)]))
    return set(numbers)


def act(gallery, action, number):
    if action == "enroll":
        gallery.enroll(batch(number))
    elif action == "screen":
        screen = gs.DuplicateScreen(device="reference", threshold=0.1, score="raw")
        copy = ANCHORS[0].with_labels(ids=["copy"])
        gallery.enroll([batch(number), copy], skip_failed=True, screen=screen)
    elif action == "delete":
        gallery.delete(batch(number).ids)
    elif action == "compact":
        gallery.compact()
    else:
        # The second writer's compact may have dropped it, or have erased what a fit saw.
        with gs.Searcher(gallery, device="reference") as searcher, suppress(gs.InputError):
            {
                "index": lambda: searcher.build_index("sketch"),
                "unindex": lambda: gallery.drop_index("sketch"),
                "calibrate": searcher.calibrate,
                "uncalibrate": gallery.drop_calibration,
            }[action]()


def victim(folder, seed, own, pipe):
    """Before each change, tell what was acknowledged and what will be."""
    gallery, chance = gs.Gallery.open(folder), random.Random(seed)
    for number in itertools.count(10_000 * seed, 2):
        action, after = chance.choice(ACTIONS), own
        if action in ("enroll", "screen", "delete"):
            if len(own) > 3 or (own and action == "delete"):
                action, number, after = "delete", min(own), own - {min(own)}
            else:
                action, after = action.replace("delete", "enroll"), own | {number}
        pipe.send((action, own, after))
        act(gallery, action, number)
        own = after


def second_writer(folder, is_over, newest):
    gallery = gs.Gallery.open(folder)
    for number in itertools.count(1, 2):
        gallery.enroll(batch(number))
        newest.value = number
        if number > 1:
            gallery.delete(batch(number - 2).ids)
        if number % 5 == 0:
            gallery.compact()
        assert {other for other in batches_in(gallery) if other % 2} == {number}
        if is_over.wait(0.05):
            return


def reader(folder, is_over, newest, searches):
    gallery, probes = gs.Gallery.open(folder), ANCHORS[::13]
    with gs.Searcher(gallery, device="reference") as searcher:
        expected, generation = measures(searcher.identify(probes, k=1)), 0
        # With a setting, it uses the stored index if there is one, and stores none.
        for index in itertools.cycle([None, "sketch:bits=1024"]):
            due, found = newest.value, searcher.identify(probes, k=1, index=index)
            assert measures(found) == expected
            assert found.generation >= generation
            generation = found.generation
            assert max([0, *(number for number in batches_in(gallery) if number % 2)]) >= due
            searches.value += 1
            if is_over.wait(0.01):
                return


def main(folder, kills):
    gallery = gs.Gallery.create(folder, layout=ANCHORS.layout, shard_rows=16)
    gallery.enroll(ANCHORS)
    for action in "screen", "index", "calibrate", "delete":  # So that all is loaded.
        act(gallery, action, 2)
    is_over, newest, searches = FORK.Event(), FORK.Value("q"), FORK.Value("q")
    others = [
        FORK.Process(target=second_writer, args=(folder, is_over, newest), daemon=True),
        FORK.Process(target=reader, args=(folder, is_over, newest, searches), daemon=True),
    ]
    for process in others:
        process.start()
    own, chance, during, untidy = set(), random.Random(0), Counter(), 0
    for seed in range(1, kills + 1):
        news, pipe = FORK.Pipe(duplex=False)
        (process := FORK.Process(target=victim, args=(folder, seed, own, pipe))).start()
        pipe.close()
        action, before, after = news.recv()
        time.sleep(chance.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -9
        untidy += bool(leftovers(gallery.path, read_manifest(gallery.path)))
        with suppress(EOFError):
            while True:
                action, before, after = news.recv()
        gallery.check()
        own = {number for number in batches_in(gallery) if not number % 2}
        assert own in (before, after)
        during[action] += 1
    is_over.set()
    for process in others:
        process.join()
        assert process.exitcode == 0
    gallery.delete([])
    assert not leftovers(gallery.path, read_manifest(gallery.path))
    print(
        f"{kills} kills, during {dict(during)}; {untidy} with uncommitted files in the folder; "
        f"{gallery.info().generation} commits; {searches.value} searches"
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
