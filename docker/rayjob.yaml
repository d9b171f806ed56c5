# GRPO on two nodes of eight GPUs, for KubeRay 1.6 or later:  kubectl apply -f docker/rayjob.yaml
# It needs the image of docker/Dockerfile, a ReadWriteMany claim `nemo-rl`, and perhaps a secret `nemo-rl` that holds
# HF_TOKEN and WANDB_API_KEY. rdma/ib stands for the resource that your RDMA device plugin offers; with no such
# network, remove it, and NCCL uses TCP.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nemo-rl-grpo
spec:
  entrypoint: nemo-rl grpo recipe=gsm8k_8b cluster.num_nodes=2 logger.log_dir=/shared/runs/gsm8k_8b
  backoffLimit: 2  # a new cluster resumes from the folder
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head  # it runs the driver and the reward functions
              image: &image nemo-rl:latest
              envFrom: &tokens
                - secretRef: {name: nemo-rl, optional: true}
              env: &environment
                - {name: HF_HOME, value: /shared/huggingface}
              resources:
                limits: {cpu: "16", memory: 64Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: nemo-rl}
            - name: shm
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *tokens
                env: *environment
                resources:
                  limits: {cpu: "64", memory: 800Gi, nvidia.com/gpu: "8", rdma/ib: "1"}
                securityContext:
                  capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
                volumeMounts: *mounts
            volumes: *volumes
