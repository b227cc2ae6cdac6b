name: instance_repeat_factor
threshold: ${recipe.repeat_threshold} # classes with a smaller share of the images and boxes are repeated
