name: federated
sampled_classes: ${recipe.sampled_classes} # unverified classes taken as negatives on each image
