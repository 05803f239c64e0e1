"""Stand-ins for the processes of a sweep, since a real one takes seconds to import torch."""

import contextlib
import copy
import csv
import io
import json
from pathlib import Path

import yaml

from partco_lightning import cli
from partco_lightning.cli import row_check
from partco_lightning.sweeps import processes, running
from tests.support.commands import small

_ANSWER, _REMEMBERED = row_check.RowChecker.answer, {}


class Process:
    """Does its work when it has been asked `polls` times."""

    def __init__(self, work, polls=1):
        self.work, self.polls, self.returncode = work, polls, None

    def poll(self):
        self.polls -= 1
        return self.wait() if self.polls <= 0 else None

    def wait(self, timeout=None):
        if self.returncode is None:
            self.returncode = self.work() or 0
        return self.returncode

    def terminate(self):
        if self.returncode is None:
            self.returncode = -15


class Machine:
    """Checks rows for real, in this process. It runs them for real too, unless it has `score`.

    Attributes:
        score: From a run's config to its All accuracy, or to the error with which it fails.
        started: The config of each run.
        together: At each start, CUDA_VISIBLE_DEVICES of every run that is under way.
    """

    def __init__(self, monkeypatch):
        self.score, self.started, self.together = None, [], []
        self.edit_answer = lambda answer: None
        self._splits, self._under_way = {}, []
        monkeypatch.setattr(processes, "start_module", self._start)
        monkeypatch.setattr(row_check.RowChecker, "answer", _remembered_answer)
        monkeypatch.setattr(running, "_POLL_SECONDS", 0)

    def _start(self, module, arguments, environment, log=None):
        if module != "partco_lightning":
            return Process(lambda: self._check(arguments))
        config = yaml.safe_load(Path(arguments[2]).read_text())
        self.started.append(config)
        process = Process(lambda: self._fit(arguments, config), polls=1 + len(self.started) % 3)
        self._under_way.append((process, environment["CUDA_VISIBLE_DEVICES"]))
        self.together.append([gpus for each, gpus in self._under_way if each.returncode is None])
        return process

    def _check(self, arguments):
        row_check.main(arguments)
        answers = json.loads(Path(arguments[1]).read_text())
        for answer in answers:
            if isinstance(answer, dict):
                self._splits[_images(answer["config"])] = answer["split"]
                self.edit_answer(answer)
        Path(arguments[1]).write_text(json.dumps(answers))

    def _fit(self, arguments, config):
        out = Path(arguments[4])
        with (out / "log.txt").open("a") as log, contextlib.redirect_stderr(log):
            try:
                if self.score is None:
                    cli.main(arguments)
                else:
                    self._pretend(config, out, log)
            except SystemExit as stop:
                return stop.code

    def _pretend(self, config, out, log):
        score = self.score(config)
        if isinstance(score, str):
            log.write(f"Epoch 0: 50%\r{'partco: error: ' + score}\n")
            raise SystemExit(1)
        metrics = {"all": score, "old": score + 1, "new": score / 2, "untrained": {"all": 40.0}}
        metrics["split_hash"] = self._splits[_images(config)]
        config["trainer"].setdefault("precision", "32-true")
        (out / "config.yaml").write_text(yaml.safe_dump(config))
        (out / "metrics.json").write_text(json.dumps(metrics))


def _remembered_answer(checker, arguments):
    """Rows that differ in their rate alone are checked once, unless they name a test's own file."""
    if any(Path(word).exists() and not Path(word).is_absolute() for word in arguments):
        return _ANSWER(checker, arguments)
    others, rate = list(arguments), None
    if "--model.lr" in others:
        place = others.index("--model.lr")
        rate, others[place : place + 2] = float(others[place + 1]), []
    if tuple(others) not in _REMEMBERED:
        _REMEMBERED[tuple(others)] = _ANSWER(checker, others)
    answer = copy.deepcopy(_REMEMBERED[tuple(others)])
    if rate is not None:
        answer["config"]["model"]["init_args"]["lr"] = answer["settings"]["model.lr"] = rate
    return answer


def _images(config):
    return config["data"]["root"], config["data"]["holdout"]


def shared_flags(vit, cub):
    return [str(flag) for flag in ("--config", "cub.yaml", *small(vit, cub))]


def table(folder="grid"):
    text = Path(folder, "table.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(io.StringIO(text)))
