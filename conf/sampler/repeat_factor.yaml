name: repeat_factor
