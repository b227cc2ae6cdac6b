name: soft_balance
exponent: 0.7 # 0 is uniform, 1 is fully class-balanced
