# A split is NAME, for lvis_v1_NAME.json in the root or in annotations/, or the path of a JSON file.
name: lvis
root: data/lvis
train_split: train
val_split: val
