name: class_aware_tsd
