"""`oidet pack`."""

from pathlib import Path

from oidet.config.dataset import dataset_of
from oidet.config.running import run_one
from oidet.config.settings import Settings


def pack_command(arguments: list[str]) -> None:
    run_one("pack", arguments, _pack)


def _pack(settings: Settings) -> None:
    from oidet.data.pack import pack

    dataset = dataset_of(settings)
    out = Path(settings["out"] or f"{settings['dataset.root']}/shards").expanduser()
    splits = settings["splits"] or [dataset.train_split, dataset.val_split]
    names = [str(split) for split in (splits if isinstance(splits, list) else [splits])]
    pack(dataset, names, out, int(settings["shard_gb"] * 1e9))
