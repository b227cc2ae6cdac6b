name: class_aware
images_per_visit: 1
