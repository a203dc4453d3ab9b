apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      # The preStop sleep, the drain, and ten seconds.
      terminationGracePeriodSeconds: 615
      automountServiceAccountToken: false
      # A Service named `gateway` would otherwise set GATEWAY_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: gateway}
      containers:
        - name: gateway
          image: rollout-gateway
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: GATEWAY_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: GATEWAY_ADMIN_KEY}
            - name: GATEWAY_ENGINE_API_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: ENGINE_API_KEY}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: keys, key: REDIS_PASSWORD}
            - {name: GATEWAY_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
            - {name: GATEWAY_ENGINE, value: "http://engine-0.engine:30000"}
            - {name: GATEWAY_DRAIN_SECONDS, value: "600"}
            - {name: GATEWAY_ENGINE_RESTART_SECONDS, value: "540"}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          # Not /readyz: the engines and Redis are shared, so their outage would take out every replica.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 4
            timeoutSeconds: 6
            failureThreshold: 2
          # A Service cuts no connection, so only the end of a frozen replica sends its agents to another.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 4
            timeoutSeconds: 8
            failureThreshold: 2
            # It would not heed SIGTERM, and hold its turns for the length of a drain.
            terminationGracePeriodSeconds: 1
          lifecycle:
            # The port closes at SIGTERM, so the Service must have dropped the pod by then.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /home/gateway/.cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# One address a replica, for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: gateway-replicas
spec:
  clusterIP: None
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gateway}
