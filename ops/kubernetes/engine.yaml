apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailrace-engine
spec:
  selector:
    matchLabels: {app: tailrace, role: engine}
  template:
    metadata:
      labels: {app: tailrace, role: engine}
    spec:
      enableServiceLinks: false  # they would set TAILRACE_* variables of their own
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: engine
          image: tailrace-engine
          envFrom:
            - configMapRef: {name: tailrace}
            - secretRef: {name: tailrace}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 3
          resources:
            # The number of threads and the size of the KV cache follow these limits.
            # For a GPU, add nvidia.com/gpu: 1.
            limits: {cpu: "4", memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
