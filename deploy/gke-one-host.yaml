# Llama-3-8B on v5e-8 hosts. docs/deployment.md says what the cluster needs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jetllama
spec:
  strategy:  # An old pod gives up its chips first. The default would wait for a spare host.
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400  # The old pod's grace period, and the new one's startup probe.
  selector:
    matchLabels:
      app: jetllama
  template:
    metadata:
      labels:
        app: jetllama
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 2x4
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
            - meta-llama/Meta-Llama-3-8B-Instruct
            - --batch_size=256
            - --max_cache_length=2048
            - --quantize_weights
            - --quantize_kv_cache
            - --drain_seconds=120
            - --log_format=json
          envFrom:
            - secretRef:
                name: jetllama  # It holds JETLLAMA_API_KEY, and HF_TOKEN for a gated model.
          resources:
            limits:
              google.com/tpu: 8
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
---
apiVersion: v1
kind: Service
metadata:
  name: jetllama-api
spec:
  selector:
    app: jetllama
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
  name: jetllama
spec:
  selector:
    matchLabels:
      app: jetllama
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: jetllama
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: jetllama
  minReplicas: 1
  maxReplicas: 4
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
