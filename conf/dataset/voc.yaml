name: voc
root: data/VOC
train_split: trainval
val_split: test
