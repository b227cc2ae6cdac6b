name: class_aware_oltr
