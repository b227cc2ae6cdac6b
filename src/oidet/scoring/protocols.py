"""The rules in which the protocols differ."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from oidet.annotations import ABSENT, DIFFICULT, GROUP, IMPLIED_ABSENT, PRESENT, Annotations
from oidet.errors import InputError, require_choice
from oidet.ragged import gather


@dataclass(frozen=True)
class Protocol:
    name: str
    labels: Literal["propagated", "as written", "absent", "unused"] = "unused"
    exhaustive: bool = False
    """Every object is boxed: all classes are scored on all images, there is no hierarchy, and a
    group is a crowd region that neither counts nor penalises."""
    expand_predictions: bool = False
    drop_empty_predictions: bool = False
    eleven_points: bool = False
    iou: float = 0.5
    coco: bool = False
    """AP is COCO's mean over ten thresholds. A report's mistakes are judged as under `voc`."""
    lvis: bool = False
    """All images are scored, there is no hierarchy, and a prediction that matches nothing is
    ignored where its class is labelled as not exhaustive."""
    per_image: int = 0
    """The predictions that count on one image, over all classes; 0 is no limit."""

    def scores_images(self, truth: Annotations, images: np.ndarray) -> np.ndarray:
        """Which of `images` are scored at all."""
        if self.exhaustive or self.lvis:
            return np.ones(len(images), bool)
        scored = truth.box_offsets[1:][images] > truth.box_offsets[images]
        if self.labels == "propagated":
            scored |= truth.label_offsets[1:][images] > truth.label_offsets[images]
        return scored

    def counts(self, flags: np.ndarray) -> np.ndarray:
        """Which of the true boxes with these flags recall is measured against."""
        return flags & (DIFFICULT | GROUP if self.exhaustive else DIFFICULT) == 0

    def true_boxes(
        self, truth: Annotations, images: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each box on `images` and each copy for an ancestor: position, class and row."""
        owner, rows = gather(truth.box_offsets, images)
        if self.exhaustive or self.lvis:
            return owner, truth.box_class[rows], rows
        copy_of, label = truth.classes.ancestors.expand(truth.box_class[rows])
        return owner[copy_of], label, rows[copy_of]

    def verified(self, truth: Annotations, images: np.ndarray) -> np.ndarray:
        """(images, classes): whether predictions of that class are scored on that image."""
        verified = self.verified_by_labels(truth, images)
        verified[self.true_boxes(truth, images)[:2]] = True
        return verified

    def verified_by_labels(self, truth: Annotations, images: np.ndarray) -> np.ndarray:
        """The part of `verified` that does not come from the boxes."""
        if self.labels == "absent":
            return truth.labelled(images, ABSENT)
        verified = np.full((len(images), len(truth.classes)), self.exhaustive)
        owner, rows = gather(truth.label_offsets, images)
        label, value = truth.label_class[rows], truth.label_value[rows]
        if self.labels == "as written":
            written = (value != IMPLIED_ABSENT) & self.scores_images(truth, images)[owner]
            verified[owner[written], label[written]] = True
        elif self.labels == "propagated":
            for chosen, reach in (
                (value == PRESENT, truth.classes.ancestors),
                ((value == ABSENT) | (value == IMPLIED_ABSENT), truth.classes.descendants),
            ):
                copy_of, reached = reach.expand(label[chosen])
                verified[owner[chosen][copy_of], reached] = True
        return verified


PROTOCOLS = {
    rules.name: rules
    for rules in (
        Protocol("official", labels="propagated", drop_empty_predictions=True),
        Protocol("mmdet", labels="as written", expand_predictions=True),
        Protocol("tsd", expand_predictions=True),
        Protocol("voc", exhaustive=True),
        Protocol("voc07", exhaustive=True, eleven_points=True),
        Protocol("coco", exhaustive=True, coco=True),
        Protocol(
            "lvis", "absent", drop_empty_predictions=True, coco=True, lvis=True, per_image=300
        ),
    )
}
OPEN_IMAGES = ("official", "mmdet", "tsd")


def choose_protocol(name: str, iou: float = 0.5, expand: bool | None = None) -> Protocol:
    """The named protocol; `expand`, if given, overrides its copying of predictions."""
    require_choice("The protocol", name, PROTOCOLS)
    if not 0 < iou <= 1:
        raise InputError(f"The IoU threshold is {iou}; it must be above 0 and at most 1.")
    rules = PROTOCOLS[name]
    if rules.coco and (iou != rules.iou or expand):
        raise InputError(
            f"The {name} protocol has its own ten IoU thresholds and no hierarchy. Leave out the "
            "threshold and the copying to ancestors, or choose another protocol, such as voc."
        )
    copies = rules.expand_predictions if expand is None else expand
    return replace(rules, iou=iou, expand_predictions=copies)


def suited_protocols(own: str, *, has_hierarchy: bool) -> list[str]:
    """A dataset's own protocol, and the others that judge its data fairly. Those of Open Images
    count a false positive only where a label rules the class out, so they flatter a model on fully
    labelled data. A class tree brings such labels, but only `official` reads all of them."""
    if own in OPEN_IMAGES:
        return list(dict.fromkeys([own, *OPEN_IMAGES]))
    return [own, "official"] if has_hierarchy and PROTOCOLS[own].exhaustive else [own]


def run_protocol(name: str, *, predicts_ancestors: bool) -> Protocol:
    """As a run applies it. Under `official` too it copies its predictions to ancestors, as a
    submission would, unless its model predicts them itself."""
    return choose_protocol(name, expand=name in OPEN_IMAGES and not predicts_ancestors)
