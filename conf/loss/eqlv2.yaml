name: eqlv2
