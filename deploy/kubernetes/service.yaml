apiVersion: v1
kind: Service
metadata:
  name: trainshape
  labels:
    app.kubernetes.io/name: trainshape
spec:
  # Headless: the name resolves to every ready pod, and the client spreads its calls over them.
  # Behind a cluster IP, its one connection would reach one pod.
  clusterIP: None
  selector:
    app.kubernetes.io/name: trainshape
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
