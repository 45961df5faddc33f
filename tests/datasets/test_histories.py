"""Any history of jobs leaves a folder with exactly the rows that it should have, in order."""

import gzip
import itertools
import os
import random
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pytest

from raytok import DatasetError
from raytok.datasets.output.store import Disk
from tests import assets
from tests.assets import expected
from tests.jobs import Workers, core_of, parts, read_ids, run, snapshot, stop_after, write_rows
from tests.small_tokenizers import small

KINDS = ["jsonl", "jsonl.gz", "jsonl.zst", "csv", "csv.gz", "tsv", "txt", "parquet", "arrow"]


class Command(NamedTuple):
    files: list
    append: bool = False
    overwrite: bool = False


class History:
    """Holds the inputs, and a plain model of the folder: the texts that it has of each file."""

    def __init__(self, root, seed):
        self.random, self.out, self.clock = random.Random(seed), root / "out", itertools.count(1)
        self.options = {"shard_bytes": self.random.choice([1, 90, 400, 10**6]), "text_unit": "line"}
        self.texts = {root / f"{n}.{self.random.choice(KINDS)}": [] for n in range(8)}
        for path in self.texts:
            self.add_rows(path, self.random.randint(1, 7))
        self.finished = {}
        """What the jobs that ended have put there."""
        self.unfinished = None
        """What it will hold if the interrupted job is carried on."""
        self.command = None
        """The last one that was not refused."""

    def add_rows(self, path, count):
        texts = list(self.texts[path])
        for _ in range(count):
            texts.append(f"{path.name} row {len(texts)}" + " tide" * self.random.randrange(9))
        self.texts[path] = texts
        plain = path.with_name(path.name.removesuffix(".gz").removesuffix(".zst"))
        if plain.suffix in (".txt", ".tsv"):
            plain.write_text("\n".join(["text"] * (plain.suffix == ".tsv") + texts))
        else:
            write_rows(plain, [{"text": text} for text in texts])
        if plain != path:
            is_gzip, content = path.suffix == ".gz", plain.read_bytes()
            path.write_bytes(gzip.compress(content) if is_gzip else pa.compress(content, "zstd"))
        os.utime(path, (next(self.clock),) * 2)

    def next_command(self):
        some = self.random.sample(list(self.texts), self.random.randint(1, 3))
        if self.random.random() < 0.2:
            self.add_rows(self.random.choice(self.command.files if self.command else some), 1)
        held = list(self.finished)
        again = [self.command._replace(overwrite=False)] if self.command else []
        return self.random.choice(
            [Command(some), Command(held or some), Command(some, overwrite=True)]
            + [Command(some, append=True)] * 3
            + [Command(list(dict.fromkeys(held + some)), append=True)]
            + again * (6 if self.unfinished else 1)
        )

    def outcome(self, command):
        """Returns what the folder must hold if the command succeeds, and whether it may be refused.
        If it must be refused, that is None."""
        given = {path: self.texts[path] for path in command.files}
        if command.overwrite or not (self.finished or self.unfinished):
            return given, False
        if command.append:
            if any(self.finished.get(path, texts) != texts for path, texts in given.items()):
                return None, True
            wanted = self.finished | given
        else:
            wanted = given
        is_same = list(wanted.items()) == list((self.unfinished or self.finished).items())
        if is_same or (command.append and not self.unfinished):
            return wanted, False
        return wanted, True  # it may replace a job that has finished no part, and nothing else

    @contextmanager
    def interruption(self, monkeypatch):
        """Gives the job's `progress`. It may stop between two parts, or in the middle of one."""
        kind = self.random.choice(["none", "none", "between", "within"])
        moves = stop_after(self.random.randrange(4))

        def move(store, *names, honest=Disk.move):
            moves(0, 0)
            honest(store, *names)

        with monkeypatch.context() as patch:
            if kind == "within":
                patch.setattr(Disk, "move", move)
            yield moves if kind == "between" else None

    def step(self, monkeypatch):
        command = self.next_command()
        wanted, may_be_refused = self.outcome(command)
        everything, earlier = snapshot(self.out), parts(self.out)
        runner = self.random.choice([None, Workers(core_of(small("plain")), 1)])
        try:
            with self.interruption(monkeypatch) as progress:
                run(
                    command.files, self.out, overwrite=command.overwrite, append=command.append,
                    progress=progress, runner=runner, **self.options,
                )  # fmt: skip
            outcome, self.finished, self.unfinished = "finished", wanted, None
        except KeyboardInterrupt:
            outcome, self.unfinished = "interrupted", wanted
            self.finished = {} if command.overwrite else self.finished
        except DatasetError:
            assert may_be_refused and snapshot(self.out) == everything
            return "refused"
        self.command = command
        assert wanted is not None
        assert command.overwrite or earlier.items() <= parts(self.out).items()
        rows = expected(small("plain"), [text for texts in wanted.values() for text in texts])
        found = read_ids(self.out) if parts(self.out) else []
        assert found == [row for row in rows if outcome == "finished" or row in found]
        return outcome


@pytest.mark.parametrize("batch", range(4))
def test_any_history_leaves_the_right_rows_or_is_refused_untouched(tmp_path, monkeypatch, batch):
    outcomes, count = set(), 200 if assets.is_exhaustive else 8
    for seed in range(batch * count, (batch + 1) * count):
        (root := tmp_path / str(seed)).mkdir()
        history = History(root, seed)
        outcomes.update(history.step(monkeypatch) for _ in range(14))
    assert outcomes == {"finished", "interrupted", "refused"}
