name: seesaw
