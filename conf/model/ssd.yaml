name: ssd
