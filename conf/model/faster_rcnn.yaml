name: faster_rcnn
