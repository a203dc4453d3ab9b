# Each worker has a name of its own (engine-0.engine, engine-1.engine, ...), so that the gateway can keep a
# session on the one with its prefix cache. List them in GATEWAY_ENGINE, or add them with POST /engines.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  serviceName: engine
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: sglang
          image: lmsysorg/sglang:v1.0.1
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --port=30000
            - --incremental-streaming-output
            - --api-key=$(ENGINE_API_KEY)
            - --admin-api-key=$(ENGINE_ADMIN_API_KEY)
          ports:
            - {name: http, containerPort: 30000}
          env:
            - name: ENGINE_API_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: ENGINE_API_KEY}
            - name: ENGINE_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: ENGINE_ADMIN_API_KEY}
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 360
          # /health and /ready fail during a pause for a weight update, which must not restart the engine.
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  clusterIP: None
  selector: {app: engine}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
# The trainer writes here, and every worker reads.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
