name: soft_balance
