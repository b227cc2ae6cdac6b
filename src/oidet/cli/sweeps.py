"""Sweeps: a folder for the sweep, a run directory in it for each job, and a closing table."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from oidet.cli.arms import JOBS, pool, started_jobs
from oidet.errors import InputError
from oidet.jobs.identity import Config, digest, sweep_folder
from oidet.reports.comparison import Row, compare, print_rows, write_rows
from oidet.reports.console import percent, print_table
from oidet.reports.summary import shown_bands
from oidet.runs import RunDirectory

log = logging.getLogger(__name__)


def parse(arguments: Sequence[str]) -> list[Override]:
    settings = [text for text in arguments if "=" in text and not text.startswith("-")]
    try:
        return OverridesParser.create().parse_overrides(settings)
    except HydraException as error:
        raise InputError(f"A setting cannot be read; quote odd characters: {error}") from None


def plan_sweep(arguments: Sequence[str]) -> tuple[Path, list[str]] | None:
    """Under `-m`: the sweep's folder, and the arguments that tell Hydra and the jobs of it."""
    if not {"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments):
        return None
    overrides = parse(arguments)
    swept = [o.key_or_group for o in overrides if o.is_sweep_override()]
    given = {o.key_or_group: str(o.get_value_string()).strip("'\"") for o in overrides}
    own_names = "run_dir" in swept or "${" in given.get("run_dir", "")
    chosen = None if own_names else given.get("run_dir")
    folder = Path(chosen or given.get("hydra.sweep.dir") or sweep_folder(given)).expanduser()
    keys, fixed = (",".join(f"'{key}'" for key in x) for x in (swept, given))
    added = [
        f"sweep={{name:'{folder.name}',folder:'{folder.as_posix()}',keys:[{keys}],fixed:[{fixed}],"
        f"own_names:{own_names}}}",
        f"hydra.sweep.dir='{folder.as_posix()}'",
    ]
    flags = [text for text in arguments if text in ("-m", "--multirun")]
    return folder, [*flags, *added, *(text for text in arguments if text not in flags)]


def place_job(config: Config, task_overrides: Sequence[str]) -> None:
    """Name a sweep's job after its swept values, and give it its own run directory."""
    sweep = config["sweep"]
    values = {o.key_or_group: str(o.get_value_string()) for o in parse(task_overrides)}
    # A sweeper may vary settings that its own config names, and the command line does not.
    sweep["keys"] += [key for key in values if key not in (*sweep["fixed"], "sweep")]
    del sweep["fixed"]
    sweep["values"] = {key: values[key] for key in sweep["keys"]}
    pairs = [(key, value) for key, value in sweep["values"].items() if key != "run_dir"]
    sweep["job"] = " ".join(v if k in ("sampler", "model") else f"{k}={v}" for k, v in pairs)
    if not sweep["own_names"]:  # without = and commas, so that the path can be a setting itself
        name = "_".join(f"{key}-{value}" for key, value in pairs) or "job"
        plain = re.sub(r"[^\w.-]+", "-", name)
        if plain != name or len(name) > 100:
            plain = f"{plain[:100]}-{digest(name)}"
        config["run_dir"] = f"{sweep['folder']}/{plain}"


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
    keys = list(next(iter(jobs.values())))
    columns = list(dict.fromkeys(column for row in figures.values() for column in row))
    table = [
        [*map(values.get, keys), run.path.name]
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
