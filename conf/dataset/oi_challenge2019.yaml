name: oi_challenge2019
root: data/OpenImages
