# Llama-3.3-70B on v5e-16 slices of four hosts. docs/deployment.md says what the cluster needs.
# LeaderWorkerSet gives each pod TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, with the leader as 0.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jetllama-slice  # Every host reads the bucket as this account. Grant it objectViewer there.
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: jetllama-slice
  annotations:
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  rolloutStrategy:  # An old group gives up its slice first, so an update needs no spare one.
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 0, maxUnavailable: 1}
  leaderWorkerTemplate:
    size: 4
    restartPolicy: RecreateGroupOnPodRestart  # The hosts of a slice start and stop together.
    leaderTemplate:
      metadata:
        labels:
          app: jetllama-slice
      spec:
        serviceAccountName: jetllama-slice
        nodeSelector:
          cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
          cloud.google.com/gke-tpu-topology: 4x4
        enableServiceLinks: false
        securityContext:
          fsGroup: 1000
        terminationGracePeriodSeconds: 150  # The pause before the stop, --drain_seconds, and 8 more.
        volumes:
          - name: cache
            emptyDir: {}
        containers:
          - name: jetllama
            image: jetllama:tpu  # Replace it with the name under which you pushed the image.
            args:
              - gs://BUCKET/llama-3.3-70b-int8
              - --batch_size=64
              - --max_cache_length=8192
              - --quantize_kv_cache
              - --drain_seconds=120
              - --log_format=json
            envFrom:
              - secretRef:
                  name: jetllama  # It holds JETLLAMA_API_KEY, and HF_TOKEN for a gated model.
            resources:
              limits:
                google.com/tpu: 4
            volumeMounts:
              - name: cache
                mountPath: /cache
            lifecycle:
              preStop:  # New requests keep coming until the Service has heard.
                exec:
                  command: [sleep, "10"]
            ports:
              - name: http
                containerPort: 8000
              - name: grpc
                containerPort: 9000
            startupProbe:  # Up to 30 minutes, to download, load and compile.
              httpGet: {path: /health, port: http}
              periodSeconds: 10
              failureThreshold: 180
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 3
            livenessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 6
    workerTemplate:  # The same flags. A worker opens no port, so it has no probe.
      spec:
        serviceAccountName: jetllama-slice
        nodeSelector:
          cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
          cloud.google.com/gke-tpu-topology: 4x4
        enableServiceLinks: false
        securityContext:
          fsGroup: 1000
        terminationGracePeriodSeconds: 150  # The pause before the stop, --drain_seconds, and 8 more.
        volumes:
          - name: cache
            emptyDir: {}
        containers:
          - name: jetllama
            image: jetllama:tpu  # Replace it with the name under which you pushed the image.
            args:
              - gs://BUCKET/llama-3.3-70b-int8
              - --batch_size=64
              - --max_cache_length=8192
              - --quantize_kv_cache
              - --drain_seconds=120
              - --log_format=json
            envFrom:
              - secretRef:
                  name: jetllama  # It holds JETLLAMA_API_KEY, and HF_TOKEN for a gated model.
            resources:
              limits:
                google.com/tpu: 4
            volumeMounts:
              - name: cache
                mountPath: /cache
            lifecycle:
              preStop:  # New requests keep coming until the Service has heard.
                exec:
                  command: [sleep, "10"]
---
apiVersion: v1
kind: Service
metadata:
  name: jetllama-slice-api
spec:
  selector:
    app: jetllama-slice
  ports:
    - name: http
      port: 8000
      targetPort: http
    - name: grpc
      port: 9000
      targetPort: grpc
---
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: jetllama-slice
spec:
  selector:
    matchLabels:
      app: jetllama-slice
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: jetllama-slice
spec:
  scaleTargetRef:
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: jetllama-slice
  minReplicas: 1
  maxReplicas: 2
  metrics:  # Whichever asks for more replicas wins.
    - type: Pods
      pods:
        metric:
          name: prometheus.googleapis.com|jetstream_slots_used_percentage|gauge
        target: {type: AverageValue, averageValue: 800m}
    - type: Pods
      pods:
        metric:
          name: prometheus.googleapis.com|jetstream_prefill_backlog_size|gauge
        target: {type: AverageValue, averageValue: "10"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600  # A new replica takes minutes to start.
