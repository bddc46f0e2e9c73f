# An autoscaling Ray cluster (KubeRay 1.6 or later), and a Prefect worker that drives runs on it.
# Put your image and your archive in, and create the three Secrets: see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: stainops
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: stainops-ray
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: { drop: [ALL] }
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # a slide that exhausts a node's memory must not take the head with it
      object-store-memory: "536870912"
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      metadata:
        labels: { app: stainops }
      spec:
        securityContext: &unprivileged-pod
          runAsNonRoot: true
          seccompProfile: { type: RuntimeDefault }
        containers:
          - name: ray-head
            image: &image stainops:0.3.0
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities: { drop: [ALL] }
            ports:
              - { name: gcs-server, containerPort: 6379 }
            resources:
              requests: { cpu: "1", memory: 4Gi }
              limits: { memory: 4Gi }
            # KubeRay's own probes ask the dashboard agent, which the image does not have.
            startupProbe: { tcpSocket: { port: 6379 }, periodSeconds: 2, failureThreshold: 150 }
            readinessProbe: { tcpSocket: { port: 6379 } }
            livenessProbe: { tcpSocket: { port: 6379 }, failureThreshold: 12 }
  workerGroupSpecs:
    - groupName: workers
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams:
        node-manager-port: "6380"
        object-store-memory: "536870912"
        disable-usage-stats: "true"
      template:
        metadata:
          labels: { app: stainops }
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged-pod
          containers:
            - name: ray-worker
              image: *image
              securityContext: *unprivileged
              # Up to three processes for each CPU, each under 1 GiB, and the object store.
              resources:
                requests: { cpu: "4", memory: 14Gi }
                limits: { cpu: "4", memory: 14Gi }
              startupProbe: { tcpSocket: { port: 6380 }, periodSeconds: 2, failureThreshold: 150 }
              readinessProbe: { tcpSocket: { port: 6380 } }
              livenessProbe: { tcpSocket: { port: 6380 }, failureThreshold: 12 }
---
# Drives each run, and alone holds the storage keys: the Ray workers get them with their tasks.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stainops-prefect-worker
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: stainops, role: prefect-worker }
  template:
    metadata:
      labels: { app: stainops, role: prefect-worker }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      shareProcessNamespace: true # gives the pod a first process that reaps orphans
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: prefect-worker
          image: stainops:0.3.0
          command: [stainops, serve]
          args:
            - s3://slides
            - s3://datasets/main
            - --cron=0 2 * * *
            - --address=stainops-head-svc:6379
          env:
            - { name: RAY_AUTH_MODE, value: token }
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: { name: stainops-ray, key: auth_token }
          envFrom:
            - secretRef: { name: stainops-prefect }
            - secretRef: { name: stainops-storage }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 4Gi }
          volumeMounts:
            - { name: object-store, mountPath: /dev/shm }
      volumes:
        - name: object-store
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
# Ray's traffic is not encrypted, so only these pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stainops
spec:
  podSelector:
    matchLabels: { app: stainops }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: stainops }
