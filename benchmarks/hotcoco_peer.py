"""Score a workload with hotcoco. It refuses predictions for images or classes without boxes, so
it gets a file without them, which `--prepare` writes outside the timed run."""

import csv
import sys
from pathlib import Path

KEYS = ("ImageID", "LabelName")  # the first two columns of the predictions


def prepare(data: Path, predictions: Path) -> None:
    with (data / "boxes.csv").open() as boxes:
        known = {row[column] for row in csv.DictReader(boxes) for column in KEYS}
    with (data / "predictions.csv").open() as source, predictions.open("w") as target:
        target.write(next(source))
        target.writelines(line for line in source if known.issuperset(line.split(",")[:2]))


def score(data: Path, predictions: Path) -> None:
    from hotcoco import COCO, COCOeval, Hierarchy

    truth = COCO.from_oid(str(data / "boxes.csv"))
    ids = {category["name"]: number for number, category in truth.cats.items()}
    hierarchy = Hierarchy.from_file(str(data / "hierarchy.json"), ids)
    found = truth.load_res_oid(str(predictions))
    evaluation = COCOeval(truth, found, "bbox", oid_style=True, hierarchy=hierarchy)
    evaluation.run()
    print(f"hotcoco, which ignores image-level labels: mAP {100 * evaluation.stats[0]:.2f}")


if __name__ == "__main__":
    (prepare if "--prepare" in sys.argv else score)(Path(sys.argv[1]), Path(sys.argv[2]))
