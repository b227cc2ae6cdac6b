name: group
