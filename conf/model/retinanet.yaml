name: retinanet
