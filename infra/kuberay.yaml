# A Ray cluster on GB200 NVL72 racks. docs/clusters.md lists what must be installed first. Change the lines marked EDIT.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: marin  # needs access to the bucket. docs/clusters.md says which kinds of credentials checkpoints can use
---
# Lets the pods of a rack reach each other's GPU memory over NVLink.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: marin
spec:
  numNodes: 0  # pods may come and go
  channel:
    resourceClaimTemplate:
      name: marin-nvlink
---
# Whoever reaches a Ray port can try to run code, so only the cluster's own pods do.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: marin
spec:
  podSelector:
    matchLabels: {ray.io/cluster: marin}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: marin}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: marin
  annotations:
    # KubeRay then leaves our commands alone, and hands them its own in KUBERAY_GEN_RAY_START_CMD.
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  headGroupSpec:
    serviceType: ClusterIP
    enableIngress: false
    rayStartParams:
      num-cpus: "0"  # the head holds the driver and the gangs' supervisors, and no step
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        serviceAccountName: marin
        containers:
          - name: ray
            image: &image registry.example.com/marin:0.1.0  # EDIT
            # With `exec`, Kubernetes' SIGTERM reaches Ray.
            command: &command
              - bash
              - -c
              - ulimit -n 65536; eval "exec /opt/marin/infra/with_domain.sh $KUBERAY_GEN_RAY_START_CMD"
            env:
              - {name: MARIN_PREFIX, value: "gs://example-bucket/marin"}  # EDIT
            envFrom: &secrets
              - secretRef: {name: marin-credentials, optional: true}  # WANDB_API_KEY, HF_TOKEN
            resources:
              requests: {cpu: "16", memory: 64Gi}
              limits: {cpu: "16", memory: 64Gi}
  workerGroupSpecs:
    # The data steps use no GPU and can take days. Run them on these, before the racks are booked.
    - groupName: data
      replicas: 8  # EDIT: 0 once the mixtures are planned
      minReplicas: 0
      maxReplicas: 64
      rayStartParams:
        object-store-memory: "4000000000"
      template:
        spec:
          serviceAccountName: marin
          containers:
            - name: ray
              image: *image
              command: *command
              envFrom: *secrets
              resources:
                limits: {cpu: "64", memory: 256Gi}
    - groupName: gb200
      # EDIT: one pod on each of the 18 nodes of 11 racks. A gang takes 16 of a rack, and the other two are spares.
      replicas: 198  # 0 while only the data steps run
      minReplicas: 0
      maxReplicas: 198
      rayStartParams:
        num-gpus: "4"
        object-store-memory: "4000000000"  # steps exchange files, not objects
      template:
        spec:
          serviceAccountName: marin
          terminationGracePeriodSeconds: 1860
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: nvidia.com/gpu.clique, operator: Exists}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
            - {key: kubernetes.io/arch, operator: Equal, value: arm64}
          resourceClaims:
            - {name: nvlink, resourceClaimTemplateName: marin-nvlink}
          containers:
            - name: ray
              image: *image
              command: *command
              env:
                # An evicted pod drains for up to this long, and its gang takes that as the notice to save.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "1800"}
              envFrom: *secrets
              securityContext:
                capabilities:
                  add: [IPC_LOCK]  # RDMA pins memory
              resources:
                claims:
                  - name: nvlink
                # EDIT: add your site's RDMA resource, or traffic between racks falls back on TCP.
                limits: {cpu: "128", memory: 800Gi, nvidia.com/gpu: "4"}
