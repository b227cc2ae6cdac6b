name: class_aware
