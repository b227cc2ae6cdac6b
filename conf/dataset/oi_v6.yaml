name: oi_v6
root: data/OpenImages
