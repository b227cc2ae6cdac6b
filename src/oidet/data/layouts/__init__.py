"""The data formats. To add one, put a file here with a `Layout` that has a `name`, and a
`conf/dataset/NAME.yaml`. With `splits` and `looks_for`, `dataset=auto` recognises it too."""
