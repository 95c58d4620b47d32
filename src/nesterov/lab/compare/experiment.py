"""Tunes every contestant with the same budget, then runs each at its best rate on fresh seeds."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

from sqlalchemy import URL

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.jobs import TUNING_SEED, Job, Missing
from nesterov.lab.compare.manifest import CODE, DATA, DATA_SAMPLE, Manifest
from nesterov.lab.compare.progress import RunProgress
from nesterov.lab.compare.race import USUAL_RUNS_A_SEED, USUAL_SCOUTING_RUNS, Race
from nesterov.lab.compare.rehearsal import Rehearsal
from nesterov.lab.compare.runs import Record
from nesterov.lab.compare.sources import Sources
from nesterov.lab.compare.standings import Standing
from nesterov.lab.compare.store import Store
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.compare.tuning import Tuning
from nesterov.lab.errors import LabError, TaskError
from nesterov.lab.output import replacing
from nesterov.lab.task.fingerprint import fingerprint
from nesterov.lab.task.seeds import seed_everything

_MANIFEST = "experiment.json"


@dataclass(frozen=True)
class Experiment:
    """`sources` identifies the code behind the task and the optimizers. It is called once they have all run.

    With the label of a `baseline`, only that one runs at the full budget, and the others race to its result.
    """

    name: str
    sources: Callable[[], Sources]
    trainer: Trainer
    lineup: list[Contestant]
    trials: int
    seeds: int
    baseline: str | None = None

    @property
    def counts_steps(self) -> bool:
        return self.trainer.budget.unit == "steps" or self.baseline is not None

    @cached_property
    def untrained_loss(self) -> float:
        return self.trainer.untrained_loss(TUNING_SEED)

    def conduct(self, out: Path, outputs: Sequence[str], storage: str | None = None) -> list[Standing]:
        """Make whichever runs the storage lacks. `outputs` names the files that will go in `out`."""
        rehearsal = Rehearsal(self.trainer)
        rehearsal.check_task()
        for contestant in self.lineup:
            rehearsal.warm_up(contestant)
        _ = self.untrained_loss  # A fault in validation shows before anything is written.
        store = self._open(out, outputs, storage)
        contestants = {contestant.label: contestant for contestant in self.lineup}
        records = self._records(store)
        total = sum(map(self._expected_runs, self.lineup))
        with RunProgress(total, _finished_runs(records)) as progress:
            while job := self._next_job(store, records):
                progress.begin(job, _finished_runs(records))
                train = partial(
                    self.trainer.train,
                    contestants[job.label],
                    job.settings,
                    seed=job.seed,
                    advance=progress.advance,
                    steps=job.steps,
                    curve=job.seed != TUNING_SEED,
                )
                try:
                    progress.end(job, store.perform(job, train))
                except TaskError:
                    if not _finished_runs(self._records(store)):  # nothing can mix, so a mended task may start here
                        store.forget_manifest()
                        (out / _MANIFEST).unlink(missing_ok=True)
                    raise
                records = self._records(store)
        return [Standing(contestant, self._result(contestant, records)) for contestant in self.lineup]

    def _races(self, contestant: Contestant) -> bool:
        return self.baseline not in (None, contestant.label)

    def _expected_runs(self, contestant: Contestant) -> int:
        if self._races(contestant):
            return (self.trials + USUAL_SCOUTING_RUNS) * contestant.tuned + USUAL_RUNS_A_SEED * self.seeds
        return self.trials * contestant.tuned + self.seeds

    def _records(self, store: Store) -> dict[str, Record]:
        return {contestant.label: store.record(contestant.label) for contestant in self.lineup}

    def _next_job(self, store: Store, records: dict[str, Record]) -> Job | None:
        jobs: list[Job] = []
        for contestant in self.lineup:
            try:
                self._result(contestant, records)
            except Missing as missing:
                jobs += missing.jobs
        # Taking turns spreads any drift in the machine's speed over all contestants.
        jobs.sort(key=lambda job: (job.seed, _finished_runs({job.label: records[job.label]})))
        # Nothing tells a killed worker from a slow one. Runs are repeatable, so when only claimed jobs
        # are left it is safe to make one again, and nobody ever waits.
        return next((job for job in jobs if not store.is_claimed(job)), jobs[0] if jobs else None)

    def _result(self, contestant: Contestant, records: dict[str, Record]) -> Record:
        """The contestant's trials and final runs. Raises `Missing` until they are all made."""
        label, record = contestant.label, records[contestant.label]
        tuning = Tuning(contestant, self.trials, self.untrained_loss)
        if self._races(contestant):
            baseline = self._result(next(each for each in self.lineup if each.label == self.baseline), records)
            if any(run.diverged for run in baseline.finals.values()):
                raise LabError(f"the baseline {self.baseline} diverged, so there is no result to reach")
            return Race(tuning, record, baseline, self.trainer.steps).result()
        if ready := tuning.ready(record.trials):
            raise Missing([Job(label, "tuning", index, TUNING_SEED, each) for index, each in ready.items()])
        seeds = range(TUNING_SEED + 1, TUNING_SEED + 1 + self.seeds)
        if missing := [seed for seed in seeds if seed not in record.finals]:
            raise Missing([Job(label, "final", seed, seed, tuning.best(record.trials)) for seed in missing])
        return record

    def _open(self, out: Path, outputs: Sequence[str], storage: str | None) -> Store:
        manifest, file = self._manifest(), out / _MANIFEST
        if not file.exists():
            if taken := [name for name in outputs if (out / name).exists()]:
                raise LabError(f"{out / taken[0]} exists and would be overwritten. Choose another --out.")
        elif text := file.read_bytes():  # If it was emptied, the storage's copy still guards the runs.
            try:
                manifest.check_continues(json.loads(text), str(out), "Choose another --out.")
            except (ValueError, KeyError, TypeError) as error:
                raise LabError(f"{file} is damaged or is not one of ours: {error!r}") from error
        out.mkdir(parents=True, exist_ok=True)
        url = storage or URL.create("sqlite", database=str(out.resolve() / "study.db")).render_as_string()
        store = Store(url, self.name, manifest)
        with replacing(file) as draft:
            draft.write_text(json.dumps(asdict(manifest), indent=2) + "\n")
        return store

    def _manifest(self) -> Manifest:
        sources, rehearsal = self.sources(), Rehearsal(self.trainer)
        settings = {
            "task": self.name,
            CODE: sources.whole,
            "the model's shapes": rehearsal.shapes_digest(),
            DATA_SAMPLE: self._fingerprint(sampled=True),
            DATA: self._fingerprint(sampled=False),
            "batch size": self.trainer.task.train_feed.batch_size,
            self.trainer.budget.unit: self.trainer.budget.count,
            "the recipe": self.trainer.task.recipe,
            "the ranking": self.trainer.criterion.name,
            "trials": self.trials,
            "device": self.trainer.device.type,
        }
        definitions = {each.label: each.definition for each in self.lineup}
        return Manifest(settings, definitions, self.seeds, sources.modules, rehearsal.first_batch())

    def _fingerprint(self, sampled: bool) -> str:
        seed_everything(0)  # A Dataset may augment its items at random.
        return fingerprint(self.trainer.task, sampled)


def _finished_runs(records: dict[str, Record]) -> int:
    return sum(len(runs) for record in records.values() for runs in vars(record).values())
