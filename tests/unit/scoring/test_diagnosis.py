"""The kinds of mistakes, their costs, confusions and worst photos, against cases worked by hand
and against a slow statement of the rules."""

from collections import Counter

import numpy as np
import pytest
from helpers import metrics, split_of
from plain_rules import as_tables, average_precisions, iou, random_case

import oidet
from oidet.annotations import Detections
from oidet.classes import Classes
from oidet.predictions.score import read_inputs
from oidet.predictions.truth import open_truth
from oidet.reports.findings import Findings
from oidet.scoring.diagnosis import KINDS, RIGHT, by_size
from oidet.scoring.evaluation import evaluate
from oidet.scoring.protocols import choose_protocol


def findings_of(truth, found, protocol):
    results = {protocol.name: evaluate(truth, found, protocol)}
    return Findings(truth, found, protocol, results, None, np.arange(len(truth)))


def random_findings(case, protocol):
    tables = as_tables(*case)
    table = tables.pop("predictions")
    inputs = read_inputs(lambda: open_truth(**tables), table, protocol)
    return findings_of(inputs.truth, inputs.detections, inputs.protocol)


@pytest.fixture
def by_hand():
    """Four cats and two dogs. Ranked by score, the predictions of each class are

    cat: background, hit, duplicate, poorly located, hit.   AP = (1/2 + 2/5) / 4 = 9/40
    dog: on the third cat, hit, on the first cat.           AP = (1/2) / 2       = 1/4

    The fourth cat is found, the second is poorly located, and the second dog is missed.
    """
    left, right, tiny = [0, 0, 0.4, 0.4], [0.6, 0.6, 1, 1], [0, 0, 0.1, 0.1]
    cat, dog = 0, 1
    boxes = [(0, cat, left), (0, cat, right), (1, cat, left), (1, dog, right)]
    boxes += [(2, cat, tiny), (2, dog, right)]
    predictions = [
        (0, cat, 0.9, [0, 0.7, 0.2, 1]),
        (0, cat, 0.8, left),
        (0, cat, 0.7, [0, 0, 0.4, 0.35]),
        (0, cat, 0.6, [0.6, 0.6, 1, 0.7]),
        (2, cat, 0.5, tiny),
        (1, dog, 0.95, left),
        (1, dog, 0.4, right),
        (0, dog, 0.3, left),
    ]
    truth = split_of(Classes.named(["cat", "dog"]), [(*box, 0) for box in boxes])
    found = Detections(*map(np.array, zip(*predictions, strict=True)))
    return findings_of(truth, found, choose_protocol("voc"))


def test_counts_and_costs_worked_by_hand(by_hand):
    assert by_hand.result.mAP == pytest.approx((9 / 40 + 1 / 4) / 2)
    mended = {
        "duplicate": (1, (1 / 2 + 2 / 4) / 4, 1 / 4),
        "poor localisation": (1, 3 * (3 / 5) / 4, 1 / 4),
        "wrong class": (2, (1 + 2 / 3 + 3 / 6) / 4, 1 / 2),
        "background": (1, (1 + 2 / 4) / 4, 1 / 4),
        "missed": (1, 9 / 40, 1 / 2),
    }
    table = oidet.Mistakes(by_hand).kinds().set_index("kind")
    for kind, (count, cat, dog) in mended.items():
        assert table["count"][kind] == count
        assert table.cost[kind] == pytest.approx((cat + dog) / 2 - by_hand.result.mAP)


def test_confusions_photos_and_sizes_worked_by_hand(by_hand):
    mistakes = oidet.Mistakes(by_hand)
    # The dog on the first cat is less sure than the cat on it, so only the third cat is confused.
    assert mistakes.confusions().to_numpy().tolist() == [["cat", "dog", 1, 1 / 4]]
    assert mistakes.worst_photos("Cat").to_numpy().tolist() == [
        ["0000.jpg", 1, 1, 3],
        ["0001.jpg", 0, 1, 0],
    ]
    assert list(mistakes.worst_photos().file) == ["0000.jpg", "0001.jpg", "0002.jpg"]
    assert mistakes.draw(count=2).width > mistakes.draw("cat", 1).width
    with pytest.raises(oidet.InputError, match="did you mean 'dog'"):
        mistakes.draw("dogs")
    # Among the large boxes, the cats rank hit, duplicate; the two other false ones are smaller.
    assert by_size(by_hand.diagnosis) == [
        ("1/16 to 1/8", 1, 1, 1),
        ("1/4 to 1/2", 5, 2, pytest.approx((1 / 3 + 1 / 4) / 2)),
    ]


@pytest.mark.parametrize("protocol", ["official", "mmdet", "tsd", "voc", "coco", "lvis"])
def test_each_hit_finds_one_object_of_its_own(protocol):
    """With groups, difficult boxes, a hierarchy, and ties of every sort."""
    for seed in range(8):
        findings = random_findings(random_case(seed), protocol)
        diagnosis, hits = findings.diagnosis, findings.matches.take(findings.matches.hit)
        found = diagnosis.target[findings.matches.hit]
        assert sorted(found) == list(np.flatnonzero(diagnosis.fates() == RIGHT))
        assert (diagnosis.objects.image[found] == hits.image).all()
        assert (diagnosis.objects.label[found] == hits.label).all()
        assert diagnosis.objects.counted.sum() == sum(c.boxes for c in findings.result.classes)


@pytest.mark.parametrize("seed", range(4))
def test_against_the_rules_stated_slowly(seed):
    rng, (boxes, _, predictions) = np.random.default_rng(seed), random_case(seed)

    def nudged(box):
        return tuple(np.add(box, [0, 0, 0.01, 0.01] + rng.random(4) / 100))

    boxes = [(image, name, nudged(box), False, False) for image, name, box, *_ in boxes]
    images = {box[0] for box in boxes}
    predictions = [(i, c, rng.random(), nudged(b)) for i, c, _, b in predictions if i in images]
    kinds, targets, surest = {}, {}, {}
    for row in sorted(predictions, key=lambda row: -row[2]):
        here = sorted((b for b in boxes if b[0] == row[0]), key=lambda b: -iou(row[3], b[2]))
        own = next((b for b in here if b[1] == row[1]), None)
        near = iou(row[3], own[2]) if own else 0
        if near >= 0.5:
            kinds[row], targets[row] = "duplicate" if ("hit", own) in surest else "hit", own
        elif iou(row[3], here[0][2]) >= 0.5:
            kinds[row], targets[row] = "wrong class", here[0]
        else:
            kinds[row], targets[row] = ("poor localisation", own) if near >= 0.1 else (KINDS[3], 0)
        surest.setdefault((kinds[row], targets[row]), row)
    missed = [box for box in boxes if box not in targets.values()]
    confused = Counter(
        (box[1], row[1])
        for (kind, box), row in surest.items()
        if kind == "wrong class" and row[2] > surest.get(("hit", box), (0, 0, 0))[2]
    )

    def mean_ap(boxes_left, rows):
        names, aps = {b[1] for b in boxes}, average_precisions(boxes_left, [], rows, {}, "voc")
        return sum(aps.values()) / len(names)

    labels = [(boxes[0][0], boxes[0][1], True)]
    mistakes = oidet.Mistakes(random_findings((boxes, labels, predictions), "voc"))
    table = mistakes.kinds().set_index("kind")
    assert {(t, p): n for t, p, n, _ in mistakes.confusions().to_numpy()} == confused
    assert table["count"]["missed"] == len(missed)
    for kind in KINDS[:4]:
        assert table["count"][kind] == list(kinds.values()).count(kind) > 0
        mended = [row for row in predictions if kinds[row] != kind] + [
            (*box[:2], row[2], box[2])
            for (its_kind, box), row in surest.items()
            if its_kind == kind and box and ("hit", box) not in surest
        ]
        assert table.cost[kind] == pytest.approx(
            mean_ap(boxes, mended) - mean_ap(boxes, predictions)
        )


def test_a_misnamed_object_is_confused_once_and_mended_with_its_ancestors():
    classes = Classes(*[("car", "cat", "animal", "vehicle")] * 2, edges=((0, 3), (1, 2)))
    box = [0, 0, 0.5, 0.5]
    truth = split_of(classes, [(0, 0, box, 0)], [(0, 1, 0), (0, 2, 0)])
    found = Detections(np.array([0]), np.array([1]), np.array([0.9]), np.array([box]))
    mistakes = oidet.Mistakes(findings_of(truth, found, choose_protocol("mmdet")))
    assert mistakes.confusions().to_numpy().tolist() == [["car", "cat", 1, 1]]
    assert list(mistakes.kinds().cost) == [0, 0, 1, 0, 0]


def test_a_runs_mistakes_are_those_that_it_recorded(trained):
    mistakes = oidet.mistakes(trained)
    costs = dict(zip(mistakes.kinds().kind, mistakes.kinds().cost, strict=True))
    assert costs == pytest.approx(metrics(trained)["mistake_costs"]) and max(costs.values()) > 0
    assert np.ptp(mistakes.draw("Round", 1)) > 200
