name: efl
alpha: 0.25
gamma: 2
scale: 8 # a rare class's exponent is up to gamma + scale
