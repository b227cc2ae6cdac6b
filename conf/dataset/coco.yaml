# A split is NAME, for annotations/instances_NAME.json, or the path of a JSON file.
name: coco
root: data/coco
train_split: train2017
val_split: val2017
