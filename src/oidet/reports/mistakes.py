"""A model's mistakes as tables and pictures, for a notebook or a script."""

from typing import TYPE_CHECKING

from oidet.errors import InputError, require_count
from oidet.reports.findings import Findings
from oidet.reports.scenes import Scenes, Tally
from oidet.scoring.diagnosis import KINDS

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image


class Mistakes:
    """What a run gets wrong on its validation split. `oidet.mistakes` makes one."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._scenes = Scenes(findings)

    def kinds(self) -> "pd.DataFrame":
        """A row for each `kind` of mistake: its `count` at any score, and its `cost`, which is the
        mAP that mending it would gain, as a fraction."""
        import pandas as pd

        counts, costs = self._findings.mistake_counts(), self._findings.costs.values()
        return pd.DataFrame({"kind": KINDS, "count": counts, "cost": list(costs)})

    def confusions(self) -> "pd.DataFrame":
        """A row for each pair of classes, the most confused first. `objects` counts the objects of
        the `true` class whose surest prediction names the `predicted` class, and `share` is their
        part of all objects of the true class."""
        import pandas as pd

        names, pairs = self._findings.truth.classes.names, self._findings.diagnosis.confusions()
        rows = [(names[true], names[other], n, n / total) for true, other, n, total in pairs]
        return pd.DataFrame(rows, columns=["true", "predicted", "objects", "share"])

    def worst_photos(self, of: str | None = None, count: int = 6) -> "pd.DataFrame":
        """The photos with the most mistakes, of the class with this name or id or else of all.
        Each row has the `file`, and counts the objects `found` and `not_found` and the
        `false_positives`. A prediction counts if it reaches its class's best-F1 score."""
        import pandas as pd

        file = self._findings.truth.file
        rows = [
            (file(image), len(found), len(unfound), len(false))
            for image, found, unfound, false in self._worst(of, count)
        ]
        return pd.DataFrame(rows, columns=["file", "found", "not_found", "false_positives"])

    def draw(self, of: str | None = None, count: int = 6) -> "Image":
        """The same photos in one picture, which a notebook shows. Objects that were found are
        green, those that were not are amber, and false positives are red."""
        from oidet.reports.plots import contact_sheet

        scenes = [self._scenes.of_tally(x, named=of is None) for x in self._worst(of, count)]
        return contact_sheet(scenes, self._findings.photo)

    def _worst(self, of: str | None, count: int) -> list[Tally]:
        require_count("count", count)
        try:
            label = None if of is None else self._findings.truth.classes.find(of)
        except InputError as error:
            raise InputError(f"The run has no such class: {error}.") from None
        return self._scenes.worst(label, count)
