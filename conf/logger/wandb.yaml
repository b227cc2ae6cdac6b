name: wandb
project: oidet
entity: null
group: null # by default the sweep
tags: []
