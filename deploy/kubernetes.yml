# A job of four ranks on Kubernetes. Each pod's index is its rank, and pod 0 runs the coordinator.
#
#   ringleader token --new | kubectl create secret generic ringleader --from-file=token=/dev/stdin
#   kubectl apply --filename deploy/kubernetes.yml

# A headless Service that gives each pod a DNS name, so that the other pods can resolve pod 0.
apiVersion: v1
kind: Service
metadata:
  name: burn-in
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: burn-in
---
apiVersion: batch/v1
kind: Job
metadata:
  name: burn-in
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # No retries: one rank's failure terminates a fixed job, so a restarted pod would have no job to join.
  backoffLimit: 0
  template:
    spec:
      subdomain: burn-in
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
      containers:
        - name: rank
          image: ringleader # Built from deploy/Dockerfile; prefix it with your registry.
          args: [worker, --duration, 60s]
          env:
            - name: RINGLEADER_WORLD_SIZE
              value: "4"
            - name: RINGLEADER_TOKEN
              valueFrom:
                secretKeyRef: { name: ringleader, key: token }
