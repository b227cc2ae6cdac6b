"""The scoring rules, stated slowly and with nothing from oidet; and random cases to try them on.

Boxes are (image, class, corners, group, difficult), labels (image, class, present) and
predictions (image, class, score, corners). `parents` maps a class to its parents.
"""

import random


def above(name, parents):
    return {name}.union(*(above(parent, parents) for parent in parents.get(name, ())))


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def shared(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return max(width, 0) * max(height, 0)


def iou(a, b):
    return shared(a, b) and shared(a, b) / (area(a) + area(b) - shared(a, b))


def covered(a, b):
    return shared(a, b) and shared(a, b) / area(a)


def average_precisions(boxes, labels, predictions, parents, protocol, threshold=0.5):
    voc = protocol.startswith("voc")
    if not voc:
        boxes = [(i, up, *rest) for i, name, *rest in boxes for up in above(name, parents)]
    if protocol in ("mmdet", "tsd"):
        predictions = [(i, up, *rest) for i, c, *rest in predictions for up in above(c, parents)]
    if protocol == "official":
        predictions = [row for row in predictions if area(row[3]) > 0]

    def is_scored(image, name):
        written = [(c, present) for i, c, present in labels if i == image]
        here = [c for i, c, *_ in boxes if i == image]
        if voc:
            return bool(here or written)
        if protocol == "official":
            return name in here or any(
                name in above(c, parents) if present else c in above(name, parents)
                for c, present in written
            )
        return name in here or (protocol == "mmdet" and here and name in dict(written))

    aps = {}
    for name in {box[1] for box in boxes}:
        own = [box for box in boxes if box[1] == name]
        total = sum(not (difficult or (voc and group)) for *_, group, difficult in own)
        ranked = [row for row in predictions if row[1] == name and is_scored(row[0], name)]
        ranked.sort(key=lambda row: (-row[2], row[0]))
        taken = set()
        outcomes = [outcome(row, own, taken, threshold, voc) for row in ranked]
        if total:
            aps[name] = average([o for o in outcomes if o is not None], total, protocol == "voc07")
    return aps


def outcome(prediction, boxes, taken, threshold, voc):
    """True, False, or None for ignored."""
    image, _, _, corners = prediction
    for group, measure in ((False, iou), (True, covered)):
        options = [n for n, box in enumerate(boxes) if box[0] == image and box[3] == group]
        best = max(options, key=lambda n: measure(corners, boxes[n][2]), default=None)
        if best is None or measure(corners, boxes[best][2]) < threshold:
            continue
        if boxes[best][4] or (voc and group):
            return None
        if best not in taken:
            taken.add(best)
            return True
        if group:
            return None
    return False


def average(outcomes, total, eleven_points):
    points = [
        (sum(outcomes[:n]) / total, sum(outcomes[:n]) / n) for n in range(1, len(outcomes) + 1)
    ]

    def best_from(recall):
        return max((p for r, p in points if r >= recall), default=0)

    if eleven_points:
        return sum(best_from(step * 0.1) for step in range(11)) / 11
    return sum(best_from(r) for (r, _), hit in zip(points, outcomes, strict=True) if hit) / total


PARENTS = {"b": ["a"], "c": ["a"], "d": ["b", "c"], "e": ["b"], "g": ["f"]}
NAMES = "abcdefgh"


def random_case(seed, images=8):
    """Coarse corners and scores make for equal overlaps, exact thresholds and tied scores."""
    rng = random.Random(seed)

    def box(least=1):
        x, y = rng.randrange(4), rng.randrange(4)
        return x / 8, y / 8, (x + rng.randint(least, 4)) / 8, (y + rng.randint(1, 4)) / 8

    def where(extra=0):
        return f"image{rng.randrange(images + extra)}", rng.choice(NAMES)

    boxes = [(*where(), box(), rng.random() < 0.25, rng.random() < 0.1) for _ in range(5 * images)]
    labels = [(*where(2), rng.random() < 0.4) for _ in range(3 * images)]
    predictions = [(*where(3), rng.randrange(12) / 12, box(0)) for _ in range(25 * images)]
    predictions += [(*row[:2], rng.randrange(12) / 12, row[2]) for row in rng.choices(boxes, k=30)]
    return boxes, labels, predictions


def as_tables(boxes, labels, predictions):
    """The keyword arguments of `oidet.score`."""
    corners = ["XMin", "YMin", "XMax", "YMax"]

    def table(names, rows):
        return dict(
            zip(["ImageID", "LabelName", *names], map(list, zip(*rows, strict=True)), strict=True)
        )

    def node(name):
        return {"LabelName": name, "Subcategory": [node(c) for c in PARENTS if name in PARENTS[c]]}

    return {
        "boxes": table(
            [*corners, "IsGroupOf", "IsDifficult"], [(*r[:2], *r[2], *r[3:]) for r in boxes]
        ),
        "labels": table(["Confidence"], labels),
        "predictions": table(["Score", *corners], [(*r[:3], *r[3]) for r in predictions]),
        "hierarchy": {"LabelName": "root", "Subcategory": [node(n) for n in "afh"]},
    }
