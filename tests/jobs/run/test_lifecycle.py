"""A seeded state machine. Whatever a user does in whatever order, no file of theirs changes, no
verdict is lost, and every count that a command prints is true."""

import csv
import random
import re
import shutil
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest

NAMES = [f"kind{kind}/{number}.jpg" for kind in range(2) for number in range(4)]
EDITABLE = [name for name in NAMES if not name.endswith("0.jpg")]  # Each class keeps an image.


def rows_of(file):
    with file.open(newline="") as opened:
        return list(csv.DictReader(opened))


class User:
    STEPS = ("rerun", "review", "move_source", "copy_run", "edit", "export", "export", "predict")

    def __init__(self, root, command, options, picture, choose):
        self.root, self.command, self.options, self.picture = root, command, options, picture
        self.choose, self.numbers, self.outcomes = choose, count(100), set()
        self.web, self.out = root / "web", root / "run"
        self.own = {}  # The content of each file of the user's, by path.
        self.verdicts = {}  # The verdict and the picture that it was on, by name.
        for name in NAMES:
            self.write(self.web / name, picture(next(self.numbers)))
        self.run("--out", self.out, *options)

    def write(self, path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        self.own[path] = data

    def fresh(self, suffix=""):
        return self.root / f"new{next(self.numbers)}{suffix}"

    def pictures(self):
        found = {name: self.own.get(self.web / name, b"") for name in NAMES}
        return {name: data for name, data in found.items() if data.startswith(b"\xff\xd8")}

    def run(self, *options):
        status, _, said = self.command("run", "--web", self.web, *options)
        assert status == 0, said
        self.scored = self.pictures()
        rows = pq.read_table(self.out / "scores.parquet").to_pylist()
        self.trained = {row["source"] for row in rows if row["weight"]}
        wrong = {n for n, data in self.scored.items() if self.verdicts.get(n) == ("wrong", data)}
        assert self.trained == self.scored.keys() - wrong

    def rerun(self):
        ways = ["--config", self.out / "config.yaml"], ["--out", self.out, *self.options]
        self.run(*self.choose(ways), "--seed", self.choose([0, 1]))

    def review(self):
        if (name := self.choose(EDITABLE)) in self.pictures():
            verdict = self.choose(["wrong", "wrong", "right"])
            self.write(file := self.fresh(".csv"), f"source,verdict\n{name},{verdict}".encode())
            self.verdicts[name] = verdict, self.pictures()[name]
            self.run("--config", self.out / "config.yaml", "--reviewed", file)

    def move_source(self):
        old, self.web = self.web, self.web.rename(self.fresh())
        for path in [path for path in self.own if old in path.parents]:
            self.own[self.web / path.relative_to(old)] = self.own.pop(path)
        if self.choose([True, False]):
            old.symlink_to(self.web)

    def copy_run(self):
        self.own |= {file: file.read_bytes() for file in self.out.rglob("*") if file.is_file()}
        self.out = shutil.copytree(self.out, self.fresh())

    def edit(self):
        file = self.web / self.choose(EDITABLE)
        if content := self.choose([self.picture(next(self.numbers)), b"<html>", None]):
            self.write(file, content)
        elif self.own.pop(file, None):
            file.unlink()

    def export(self):
        out, now = self.fresh(self.choose(["", ".csv"])), self.pictures()
        options = ["--out", out, "--web", self.web, "--min-score=0"]
        status, said, _ = self.command("export", self.out, *options)
        is_intact = all(now.get(name) == self.scored[name] for name in self.trained)
        assert (status, out.exists()) == ((0, True) if is_intact else (2, False))
        self.outcomes.add(("export", status))
        if is_intact:
            assert said.startswith(f"{len(self.trained)} of {len(self.scored)} web images")
            rows = rows_of(out if out.suffix else out / "labels.csv")
            written = sorted((out / row["path"]).read_bytes() for row in rows)
            assert written == sorted(self.scored[name] for name in self.trained)

    def predict(self):
        out = self.root / f"{self.choose('ab')}.csv"
        if edited := self.choose([None, None, out, out.with_suffix(".skipped.csv")]):
            self.write(edited, b"source,label,probability\r\nmine.jpg,kind0,1.0\r\n")
        status, said, _ = self.command("predict", self.out, self.web, "--out", out)
        assert status == (2 if out in self.own else 0)
        self.outcomes.add(("predict", status))
        counts = re.findall(r"(\d+) (?:predictions|skipped): (.*)", said)
        assert all(len(rows_of(Path(file))) == int(number) for number, file in counts)
        files = sum(self.web in path.parents for path in self.own)
        assert sum(int(number) for number, _ in counts) == (0 if status else files)

    def check(self):
        assert {path: path.read_bytes() for path in self.own} == self.own
        rows = rows_of(self.out / "verdicts.csv") if self.verdicts else []
        wanted = {name: verdict for name, (verdict, _) in self.verdicts.items()}
        assert {row["source"]: row["verdict"] for row in rows} == wanted


@pytest.mark.parametrize("seed", [0, 2])
def test_any_sequence_of_commands_loses_nothing(command, small, encoded, tmp_path, seed):
    options = [f"--set={name}={value}" for name, value in small.items()]
    options += ["--method=plain", "--epochs=1", f"--store={tmp_path / 'store'}"]
    user = User(tmp_path, command, options, encoded, random.Random(seed).choice)
    for _ in range(60):
        getattr(user, user.choose(User.STEPS))()
        user.check()
    assert len(user.outcomes) == 4, "Each command should both succeed and refuse."
