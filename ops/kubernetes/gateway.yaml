# A StatefulSet, because a gateway that keeps its name keeps its reply topics.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tailrace-gateway
spec:
  serviceName: tailrace-gateway
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: tailrace, role: gateway}
  template:
    metadata:
      labels: {app: tailrace, role: gateway}
    spec:
      enableServiceLinks: false  # they would set TAILRACE_* variables of their own
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: tailrace-gateway
          args: [gateway, --grpc-port=8001]
          lifecycle:
            preStop:  # wait until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          envFrom:
            - configMapRef: {name: tailrace}
            - secretRef: {name: tailrace}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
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
            requests: {cpu: "1", memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tailrace-gateway
spec:
  selector: {app: tailrace, role: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tailrace-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tailrace, role: gateway}
