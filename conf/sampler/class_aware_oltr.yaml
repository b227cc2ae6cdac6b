name: class_aware_oltr
images_per_visit: 1
reduce: 4 # an epoch is classes x the largest class's images / reduce
