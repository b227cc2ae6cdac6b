name: transformers # DETR, Deformable DETR, RT-DETR or D-FINE
weights: null # hf:NAME on the Hugging Face hub, or hf:FOLDER
