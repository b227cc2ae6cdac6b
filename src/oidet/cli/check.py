"""`oidet check`."""

from pathlib import Path

from oidet.annotations import Annotations
from oidet.config.running import run_one
from oidet.config.settings import Settings
from oidet.errors import InputError
from oidet.parts import label, own_parts
from oidet.sampling.base import SAMPLERS, Sampler
from oidet.schema.catalogue import find


def check_command(arguments: list[str]) -> None:
    run_one("check", arguments, _check)


def samplers_for(settings: Settings) -> list[Sampler]:
    """Every sampler of ours, as training under this recipe would configure it."""
    threshold, samplers = settings.get("recipe.repeat_threshold"), []
    for name, kind in sorted(own_parts(SAMPLERS).items(), key=lambda item: item[0] != "group"):
        repeats = threshold is not None and find("sampler.threshold", part=name)
        samplers.append(kind(threshold) if repeats else kind())
    return samplers


def _check(settings: Settings) -> None:
    from oidet.config.assembly import Assembly
    from oidet.config.jobs import announce
    from oidet.reports.check import check
    from oidet.training.batches import Pipeline

    announce(settings)
    assembly = Assembly(settings)
    data, dataset = assembly.data, assembly.data.dataset
    name = settings.part("dataset") or dataset.name
    out = Path(settings["out"] or f"runs/check-{name}").expanduser()

    def pipeline_of(split: Annotations) -> Pipeline:
        if dataset.shards:
            dataset.photo_digest(split, training=True)
            dataset.photo_digest(dataset.validation(), training=False)
        photos, size = dataset.photos(training=True), assembly.model.input_size()
        return Pipeline(split, photos, size, data.group_of, data.transforms)

    samplers = {label(sampler): sampler for sampler in (*samplers_for(settings), data.sampler)}
    if broken := check(dataset, [*samplers.values()], pipeline_of, out, photos=settings["photos"]):
        raise InputError(
            f"{broken:,} photos are missing or broken, or do not fit their boxes; "
            f"see {out / 'problems.csv'}."
        )
