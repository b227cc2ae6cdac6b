name: repeat_factor
threshold: ${recipe.repeat_threshold} # classes in a smaller share of the images are repeated
