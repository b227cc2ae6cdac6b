"""Score a workload with hotcoco. It refuses predictions on images without boxes, so it gets a
file without them, which `--prepare` writes outside the timed run."""

import sys
from pathlib import Path


def prepare(data: Path, predictions: Path) -> None:
    with (data / "boxes.csv").open() as boxes:
        known = {line.partition(",")[0] for line in boxes}
    with (data / "predictions.csv").open() as source, predictions.open("w") as target:
        target.writelines(line for line in source if line.partition(",")[0] in known)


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
