# NOT RUN: linted, but never applied. It fine-tunes on 16 GPUs, with KubeRay 1.6 or later.
# Replace REGISTRY and BUCKET, and create the secret weakshot-storage with your AWS_* variables.
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: weakshot
spec:
  entrypoint: >-
    weakshot run --address auto --workers 16 --finetune
    --web s3://BUCKET/web-shards --clean s3://BUCKET/clean-shards --out s3://BUCKET/runs/first
  # Only workers offer this, so the command's own process stays off the head.
  entrypointResources: '{"lead": 1}'
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  # Each new attempt resumes from the store.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/weakshot:0.1.0
              envFrom:
                - secretRef:
                    name: weakshot-storage
              resources:
                limits:
                  cpu: "2"
                  memory: 8Gi
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"lead\": 1}"'
        template:
          spec:
            # A pod that is told to end drains for this long, and training checkpoints.
            terminationGracePeriodSeconds: 120
            containers:
              - name: worker
                image: REGISTRY/weakshot:0.1.0
                envFrom:
                  - secretRef:
                      name: weakshot-storage
                env:
                  - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                    value: "100"
                  - name: WEAKSHOT_CACHE_DIR
                    value: /cache
                  - name: WEAKSHOT_CACHE_GIB
                    value: "200"
                # RDMA pins memory. Also request your cluster's RDMA device, such as rdma/ib.
                securityContext:
                  capabilities:
                    add: [IPC_LOCK]
                resources:
                  limits:
                    nvidia.com/gpu: "8"
                    cpu: "96"
                    memory: 512Gi
                volumeMounts:
                  - name: cache
                    mountPath: /cache
            volumes:
              - name: cache
                emptyDir: {}
