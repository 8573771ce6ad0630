apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trainshape
  labels:
    app.kubernetes.io/name: trainshape
spec:
  maxUnavailable: 1
  # A database outage makes every pod unready, which must not block the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: trainshape
