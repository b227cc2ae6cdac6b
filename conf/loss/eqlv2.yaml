name: eqlv2
gamma: 12 # how abruptly the weights change around mu
mu: 0.8 # the ratio of positive to negative gradient below which a class is helped
alpha: 4 # a helped class's positives weigh up to 1 + alpha
