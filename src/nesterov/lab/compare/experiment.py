"""Tunes every contestant with the same budget, then runs each at its best rate on fresh seeds."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from sqlalchemy import URL

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.manifest import CODE, DATA, DATA_SAMPLE, Manifest
from nesterov.lab.compare.progress import RunProgress
from nesterov.lab.compare.runs import Record
from nesterov.lab.compare.search import BisectingSampler, grid_size
from nesterov.lab.compare.sources import Sources
from nesterov.lab.compare.standings import Standing
from nesterov.lab.compare.store import Job, Store
from nesterov.lab.compare.trainer import Trainer, seed_everything
from nesterov.lab.errors import LabError, TaskError
from nesterov.lab.output import replacing
from nesterov.lab.task import fingerprint

# Final runs count their seeds from 1, so none of them was seen in tuning.
TUNING_SEED = 0
_MANIFEST = "experiment.json"


@dataclass(frozen=True)
class Experiment:
    """`sources` identifies the code behind the task and the optimizers. It is called once they have all run."""

    name: str
    sources: Callable[[], Sources]
    trainer: Trainer
    lineup: list[Contestant]
    trials: int
    seeds: int

    def conduct(self, out: Path, outputs: Sequence[str], storage: str | None = None) -> list[Standing]:
        """Make whichever runs the storage lacks. `outputs` names the files that will go in `out`."""
        self.trainer.check_task()
        for contestant in self.lineup:
            self.trainer.warm_up(contestant)
        store = self._open(out, outputs, storage)
        contestants = {contestant.label: contestant for contestant in self.lineup}
        records = self._records(store)
        total = sum(self.trials * contestant.tuned + self.seeds for contestant in self.lineup)
        with RunProgress(total, _finished_runs(records)) as progress:
            while job := self._next_job(store, records):
                progress.begin(job, _finished_runs(records))
                train = partial(self.trainer.train, contestants[job.label], seed=job.seed, advance=progress.advance)
                try:
                    progress.end(job, store.perform(job, train))
                except TaskError:
                    if not _finished_runs(self._records(store)):  # nothing can mix, so a mended task may start here
                        store.forget_manifest()
                        (out / _MANIFEST).unlink(missing_ok=True)
                    raise
                records = self._records(store)
        return [Standing(contestant, records[contestant.label]) for contestant in self.lineup]

    def _records(self, store: Store) -> dict[str, Record]:
        return {contestant.label: store.record(contestant.label) for contestant in self.lineup}

    def _next_job(self, store: Store, records: dict[str, Record]) -> Job | None:
        jobs = [job for each in self.lineup for job in self._ready_jobs(each, records[each.label])]
        # Taking turns spreads any drift in the machine's speed over all contestants.
        jobs.sort(key=lambda job: (job.stage == "final", job.index))
        # Nothing tells a killed worker from a slow one. Runs are repeatable, so when only claimed jobs
        # are left it is safe to make one again, and nobody ever waits.
        return next((job for job in jobs if not store.is_claimed(job)), jobs[0] if jobs else None)

    def _ready_jobs(self, contestant: Contestant, record: Record) -> list[Job]:
        if contestant.tuned and len(record.trials) < self.trials:
            ready = range(max(grid_size(self.trials), len(record.trials) + 1))
            return [
                Job(contestant.label, "tuning", index, TUNING_SEED, contestant.rates, contestant.may_widen)
                for index in ready
                if index not in record.trials
            ]
        lr = record.best_trial.lr if contestant.tuned else contestant.rates[0]
        seeds = range(TUNING_SEED + 1, TUNING_SEED + 1 + self.seeds)
        return [Job(contestant.label, "final", seed, seed, (lr, lr)) for seed in seeds if seed not in record.finals]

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
        store = Store(url, self.name, manifest, BisectingSampler(self.trials))
        with replacing(file) as draft:
            draft.write_text(json.dumps(asdict(manifest), indent=2) + "\n")
        return store

    def _manifest(self) -> Manifest:
        sources = self.sources()
        settings = {
            "task": self.name,
            CODE: sources.whole,
            "the model's shapes": self.trainer.shapes_digest(),
            DATA_SAMPLE: self._fingerprint(sampled=True),
            DATA: self._fingerprint(sampled=False),
            "batch size": self.trainer.task.batch_size,
            "epochs": self.trainer.epochs,
            "trials": self.trials,
            "device": self.trainer.device.type,
        }
        definitions = {each.label: each.definition for each in self.lineup}
        return Manifest(settings, definitions, self.seeds, sources.modules, self.trainer.first_batch())

    def _fingerprint(self, sampled: bool) -> str:
        seed_everything(0)  # A Dataset may augment its items at random.
        return fingerprint(self.trainer.task, sampled)


def _finished_runs(records: dict[str, Record]) -> int:
    return sum(len(record.trials) + len(record.finals) for record in records.values())
