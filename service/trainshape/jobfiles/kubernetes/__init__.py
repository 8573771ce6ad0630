"""What the Job and the TrainJob share: names, YAML, and the pod."""
