"""Runs kept as Optuna trials, so that a command can resume and several workers can share the work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, get_args

import optuna
from optuna.exceptions import StorageInternalError
from optuna.samplers import RandomSampler
from optuna.storages import RDBStorage
from optuna.trial import TrialState
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from nesterov.lab.compare.jobs import Job, Stage
from nesterov.lab.compare.manifest import Manifest
from nesterov.lab.compare.runs import Epoch, Record, Run
from nesterov.lab.errors import LabError

_CONNECTION_ATTEMPTS = 4
_DATABASE_ERRORS = (SQLAlchemyError, StorageInternalError)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except _DATABASE_ERRORS as error:
        raise LabError(f"cannot use the storage: {_first_cause(error)}") from error


class Store:
    """One study holds the manifest, and one for each contestant and stage holds the runs."""

    @_explaining_failure()
    def __init__(self, url: str, name: str, manifest: Manifest) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._storage, self._name = _connect(url), name
        self._studies: dict[tuple[str, ...], optuna.Study] = {}
        root = self._study()
        if stored := root.user_attrs.get("manifest"):
            manifest.check_continues(stored, "the storage", "Choose another --storage or --out.")
        root.set_user_attr("manifest", asdict(manifest))

    @_explaining_failure()
    def forget_manifest(self) -> None:
        self._study().set_user_attr("manifest", None)

    @_explaining_failure()
    def record(self, label: str) -> Record:
        return Record(*(self._finished(label, stage) for stage in get_args(Stage)))

    @_explaining_failure()
    def is_claimed(self, job: Job) -> bool:
        """Whether a worker has begun this job. That worker may since have been killed."""
        running = self._study(job.label, job.stage).get_trials(deepcopy=False, states=[TrialState.RUNNING])
        return any(trial.user_attrs.get("index") == job.index for trial in running)

    @_explaining_failure()
    def perform(self, job: Job, train: Callable[[], Run]) -> Run:
        """Claim the job, train, and store the run."""
        study = self._study(job.label, job.stage)
        trial = study.ask()
        try:
            trial.set_user_attr("index", job.index)
            trial.suggest_float("lr", job.settings.lr, job.settings.lr, log=True)
            run = train()
            trial.set_user_attr("run", asdict(run))
        except BaseException:
            # The first error is the one to show, and a trial left running is made again anyway.
            with suppress(*_DATABASE_ERRORS):
                study.tell(trial, state=TrialState.FAIL)
            raise
        study.tell(trial, run.score)
        return run

    def _finished(self, label: str, stage: Stage) -> dict[Any, Run]:
        runs: dict[Any, Run] = {}
        for trial in self._study(label, stage).get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            # Two workers can end up making the same run. The one that began first counts.
            runs.setdefault(trial.user_attrs["index"], _decode(trial.user_attrs["run"]))
        return dict(sorted(runs.items()))

    def _study(self, *path: str) -> optuna.Study:
        if path not in self._studies:
            self._studies[path] = optuna.create_study(
                storage=self._storage,
                sampler=RandomSampler(),  # never asked to choose, and the cheapest to build
                study_name="/".join((self._name, *path)),
                direction="minimize",
                load_if_exists=True,
            )
        return self._studies[path]


def _decode(stored: dict[str, Any]) -> Run:
    return replace(Run(**stored), epochs=[Epoch(**epoch) for epoch in stored["epochs"]])


def _connect(url: str, attempts: int = _CONNECTION_ATTEMPTS) -> RDBStorage:
    try:
        return RDBStorage(url)
    except (*_DATABASE_ERRORS, ImportError, RuntimeError, ValueError) as error:
        # Workers that start together collide while they create the tables.
        if attempts > 1 and isinstance(error, DBAPIError | StorageInternalError):
            time.sleep(0.2)
            return _connect(url, attempts - 1)
        raise LabError(f"cannot open the storage: {_first_cause(error)}") from error


def _first_cause(error: BaseException) -> str:
    """The database's own words, which SQLAlchemy and Optuna each wrap in a paragraph."""
    while isinstance(error, _DATABASE_ERRORS) and error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0]
