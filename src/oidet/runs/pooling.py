"""From the paths that `oidet compare` is given to arms: runs that differ only in their seed."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from oidet.console import percent, print_table
from oidet.errors import InputError, some
from oidet.reports.comparison import Arm, Row, compare, print_rows, write_rows
from oidet.reports.summary import shown_bands
from oidet.run_directory import RunDirectory
from oidet.runs.identity import digest, identity
from oidet.schema.keys import Config, leaves
from oidet.tables.text_files import read_yaml

log = logging.getLogger(__name__)

JOBS, PLAN = "jobs.txt", "multirun.yaml"
"""A sweep's own files: the jobs that have started, and Hydra's record of the command."""
_SEED_IN_PATH = re.compile(r"(?<![a-z])seed-(\d+)")
_NO_SETTING = ("seed", "weights")

Values = dict[str, str]


@dataclass(frozen=True)
class _Run:
    directory: RunDirectory
    values: Values
    """What its sweep varied."""
    settings: str
    """All that makes the run what it is, less its seed."""
    seed: tuple[object, ...]
    making: str = ""
    """The code that made it, and the content of its data."""
    stands_for: Values = field(default_factory=dict)
    """If the command gave it other values than it is named after: those that decide it."""

    @classmethod
    def at(cls, path: Path) -> "_Run":
        run = RunDirectory(path)
        if not run.config.exists():  # nothing says which runs it is a repetition of
            return cls(run, {}, str(path), ())
        config = run.settings()
        sweep = config.get("sweep") or {}
        values, (settings, seed) = sweep.get("values", {}), arm_and_seed(config)
        return cls(run, values, settings, seed, _making(run), sweep.get("stands_for", {}))

    def is_result_of(self, job: Values) -> bool:
        if self.stands_for:
            return self.stands_for.items() <= job.items()
        return job.items() <= self.values.items()


def arm_and_seed(config: Config) -> tuple[str, tuple[object, ...]]:
    """All that makes a run what it is, less its seed; and that seed."""
    settings = dict(leaves(identity(config, by_content=False)))
    kept = {key: value for key, value in settings.items() if key not in _NO_SETTING}
    trained = (config.get("sweep") or {}).get("trained", {})
    kept |= {"checkpoint": trained["arm"]} if trained else {}
    # A run that starts from a sweep's checkpoint, or evaluates one, has that seed in a path.
    text = json.dumps(kept, sort_keys=True, default=str)
    seed = (config.get("seed"), *trained.get("seed", ()), *_SEED_IN_PATH.findall(text))
    return _SEED_IN_PATH.sub("seed", text), seed


def trained_as(path: Path) -> Config:
    """What an evaluation keeps of a sweep's run, so as to be named and pooled as that run is."""
    run = _Run.at(path)
    values = {key: value for key, value in run.values.items() if key != "run_dir"}
    arm = digest(run.settings + run.making)
    return {"values": values or {"run": path.name}, "arm": arm, "seed": list(run.seed)}


def finished_runs(folder: Path) -> list[Path]:
    """Those of a sweep. Nothing, if the folder is no sweep."""
    if not _is_sweep(folder):
        return []
    arms, missing = gather([folder])
    if not arms:
        raise InputError(f"The sweep {folder} has no finished run.")
    if missing:
        log.warning("These jobs have no result yet, and are left out: %s.", some(missing, 30, "; "))
    return [run.path for arm in arms for run in arm.runs]


def gather(paths: Sequence[Path]) -> tuple[list[Arm], list[str]]:
    """The arms among these runs and sweeps, and a phrase for each job that has no result yet."""
    # The shell turns SWEEP/* into the sweep's runs and its files, which stand for the sweep.
    paths = [p.parent if p.is_file() and _is_sweep(p.parent) else p for p in paths]
    sweeps = [path for path in dict.fromkeys(paths) if not _is_run(path)]
    found: dict[Path, Path] = {}
    for path in paths:
        owner = path.parent if path.parent in sweeps else path
        for run in _runs_in(owner) if owner in sweeps else [path]:
            found.setdefault(run.resolve(), run)
    runs = [_Run.at(path) for path in found.values()]
    missing = [
        f"{run.directory.path} has not finished" for run in runs if not run.directory.finished
    ]
    for folder in sweeps:
        missing += [f"{_label(job)} has not started" for job in _unstarted(folder, runs)]
    finished = [run for run in runs if run.directory.finished]
    _explain_split_seeds(finished)
    if not sweeps and len({(run.settings, run.making) for run in finished}) == 1:
        return _named([[run] for run in finished]), missing  # seeds, to be set against each other
    return _named(_pooled(finished)), missing


def pool(paths: Sequence[Path]) -> list[Arm]:
    """The arms among these finished runs."""
    return _named(_pooled([_Run.at(path) for path in paths]))


def baseline_first(arms: Sequence[Arm], wanted: str) -> list[Arm]:
    """`wanted` is an arm's name, some of the settings or values in it, or one of its runs."""

    def fits(arm: Arm) -> bool:
        words = {x for word in arm.name.split() for x in (word, word.partition("=")[2])}
        folders = {run.path.resolve() for run in arm.runs}
        return words >= set(wanted.split()) or Path(wanted).resolve() in folders

    chosen = [arm for arm in arms if arm.name == wanted] or list(filter(fits, arms))
    if len(chosen) != 1:
        trouble = "fits several arms" if chosen else "is no arm with a finished run"
        names = some((repr(arm.name) for arm in chosen or arms), 20)
        raise InputError(f"--baseline {wanted} {trouble}. Choose one of {names}.")
    return [*chosen, *(arm for arm in arms if arm is not chosen[0])]


def started_jobs(folder: Path) -> dict[str, Values]:
    """The run directory and swept values of each job that the sweep's last command has started."""
    return dict(_read(folder / JOBS) or [])


def _is_run(path: Path) -> bool:
    run = RunDirectory(path)
    return run.finished or run.config.is_file()


def _is_sweep(path: Path) -> bool:
    return (path / JOBS).is_file() or (path / PLAN).is_file()


def _runs_in(folder: Path) -> list[Path]:
    """In the order of the sweep's command. Jobs with a `run_dir` of their own may lie elsewhere."""
    inside = [path for path in sorted(folder.glob("*")) if _is_run(path)]
    names = {path.name for path in inside}
    outside = [Path(path) for path in started_jobs(folder) if Path(path).name not in names]
    runs = inside + list(filter(_is_run, outside))
    if not runs and not _is_sweep(folder):
        state = "has no metrics.json and holds no runs" if folder.exists() else "does not exist"
        raise InputError(f"{folder} is not a finished run or a sweep: it {state}.")
    order = [*_planned(folder), *started_jobs(folder).values()]

    def place(path: Path) -> int:
        run = _Run.at(path)
        return next((i for i, job in enumerate(order) if run.is_result_of(job)), len(order))

    return sorted(runs, key=place)


def _planned(folder: Path) -> list[Values]:
    """The jobs that the sweep's last command lists. A sweeper that searches lists none."""
    from hydra.core.override_parser.overrides_parser import OverridesParser

    task = (_read(folder / PLAN) or {}).get("hydra", {}).get("overrides", {}).get("task", [])
    swept = [o for o in OverridesParser.create().parse_overrides(task) if o.is_sweep_override()]
    if not swept or not all(o.is_choice_sweep() or o.is_range_sweep() for o in swept):
        return []
    keys, choices = [o.key_or_group for o in swept], [o.sweep_string_iterator() for o in swept]
    return [dict(zip(keys, values, strict=True)) for values in product(*choices)]


def _unstarted(folder: Path, runs: Sequence[_Run]) -> list[Values]:
    here = {folder.resolve(), *(Path(path).resolve().parent for path in started_jobs(folder))}
    there = [run for run in runs if run.directory.path.resolve().parent in here]
    return [job for job in _planned(folder) if not any(run.is_result_of(job) for run in there)]


def _making(run: RunDirectory) -> str:
    metrics = run.metrics() if run.finished else {}
    return json.dumps({**metrics.get("code", {}), **metrics.get("data", {})}, sort_keys=True)


def _pooled(runs: Sequence[_Run]) -> list[list[_Run]]:
    """A run that other code or data has made is no repetition, and a second run of one seed is no
    further evidence. Each begins another arm."""
    groups: dict[tuple[str, str, int], list[_Run]] = {}
    seen, firsts = Counter[object](), dict[str, _Run]()
    for run in runs:
        first = firsts.setdefault(run.settings, run)
        key = (run.settings, run.making, seen[run.settings, run.making, run.seed])
        if run.making != first.making and key not in groups:
            log.warning(
                "%s is not pooled with %s, since they differ in their code or data: %s.",
                run.directory.path,
                first.directory.path,
                _differing(run.making, first.making),
            )
        groups.setdefault(key, []).append(run)
        seen[run.settings, run.making, run.seed] += 1
    return list(groups.values())


def _explain_split_seeds(runs: Sequence[_Run]) -> None:
    """A sweep that was continued with other settings has seeds that only look like repetitions."""
    firsts: dict[tuple[Path, str], _Run] = {}
    told = set()
    for run in (run for run in runs if run.values):
        swept = _label({key: value for key, value in run.values.items() if key != "seed"})
        first = firsts.setdefault((run.directory.path.parent, swept), run)
        if run.settings != first.settings and run.settings not in told:
            told.add(run.settings)
            keys = _differing(run.settings, first.settings)
            paths = (run.directory.path, first.directory.path)
            log.warning("%s is not pooled with %s, since they differ in %s.", *paths, keys)


def _differing(first: str, second: str) -> str:
    """The keys whose values differ between two JSON objects."""
    ours, theirs = json.loads(first), json.loads(second)
    return some(key for key in ours | theirs if ours.get(key) != theirs.get(key))


def _named(groups: Sequence[list[_Run]]) -> list[Arm]:
    """After what the sweep varied or, where that does not tell the arms apart, their folders."""
    if not groups:
        return []
    paths = [group[0].directory.path.resolve() for group in groups]
    shared = os.path.commonpath([path.parent for path in paths])
    folders = [path.relative_to(shared).as_posix() for path in paths]
    labels = [_shared_label(group) for group in groups]
    names = []
    for label, folder, group in zip(labels, folders, groups, strict=True):
        if label and labels.count(label) == 1:
            names.append(label)
        else:
            names.append(f"{folder} and others" if len(group) > 1 else folder)
    if len(groups) == 1 and not labels[0] and len(groups[0]) > 1:
        names = [Path(shared).name]
    return [
        Arm(name, [run.directory for run in group])
        for name, group in zip(names, groups, strict=True)
    ]


def _shared_label(group: list[_Run]) -> str:
    values = {k: v for k, v in group[0].values.items() if k not in ("seed", "run_dir")}
    return _SEED_IN_PATH.sub("seed-*", _label(values)) if len(group) > 1 else _label(values)


def _label(values: Values) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _read(path: Path) -> Any:
    try:
        return read_yaml(path, typed=True) if path.is_file() else None
    except InputError:
        raise InputError(f"{path} is damaged. Delete it; the runs do not need it.") from None


def record_job(config: Config) -> None:
    """Add the job to its sweep's `jobs.txt`; a launcher may run it on another machine."""
    with (Path(config["sweep"]["folder"]) / JOBS).open("a") as file:
        file.write(yaml.safe_dump([[str(config["run_dir"]), config["sweep"]["values"]]]))


def print_sweep(folder: Path) -> None:
    """A row for each job, then for each arm with its seeds pooled. The latter go to a CSV too."""
    jobs = {RunDirectory(Path(path)): values for path, values in started_jobs(folder).items()}
    scored = {run: m for run in jobs if run.finished and (m := run.metrics()).get("classes")}
    if not scored:
        return
    figures = {run: {"mAP": m["mAP"], **shown_bands(m)} for run, m in scored.items()}
    keys = list(dict.fromkeys(key for values in jobs.values() for key in values))
    columns = list(dict.fromkeys(column for row in figures.values() for column in row))
    table = [
        [*(values.get(key, "") for key in keys), run.path.name]
        + [percent(figures.get(run, {}).get(column)) for column in columns]
        for run, values in jobs.items()
    ]
    print_table([*keys, "run", *columns], table, f"Jobs in {folder}", left=len(keys) + 1)
    arms = pool([run.path for run in scored])
    rows = [Row.alone(arm) for arm in arms]
    # Resampling can take minutes, which a sweep that was told to stop does not have.
    if len(arms) > 1 and len(scored) == len(jobs):
        try:
            rows = compare(arms).rows
        except InputError as error:
            log.info("The arms get no intervals. %s", error)
    print_rows(rows)
    write_rows(folder / "results.csv", rows)
    log.info(
        "The table is in %s. `oidet compare %s --baseline ARM` sets the arms against any one.",
        *(folder / "results.csv", folder),
    )
