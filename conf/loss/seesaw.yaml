name: seesaw
p: 0.8 # how much a rarer class is spared
q: 2 # how much a wrong class that outscores the true one is penalised
temperature: 20 # the scale of the cosine classifier's logits
