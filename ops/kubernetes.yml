# Workers, and a supervisor that serves the metrics. Set the image, the settings, and the role that
# has iam-policy.json. The image needs tini as its init process, which ops/Dockerfile installs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lazaretto
data:
  CELERY_APP: tasks
  CELERY_BROKER_URL: redis://valkey:6379/0
  CELERY_RESULT_BACKEND: redis://valkey:6379/0
  LAZARETTO_STORE: s3://BUCKET/PREFIX
  LAZARETTO_RETENTION: 30d
  # At the memory limit, Kubernetes 1.28 and later kill the whole container. With this, the largest
  # unit is stopped first, as `out_of_memory` and with its stack.
  LAZARETTO_MEMORY_GUARD: 90%
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lazaretto
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ROLE
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lazaretto-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: lazaretto-worker}
  template:
    metadata:
      labels: {app: lazaretto-worker}
    spec:
      serviceAccountName: lazaretto
      # Time to finish a unit and hand the job over. A longer unit is killed, and uses no attempt.
      terminationGracePeriodSeconds: 120
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: worker
          image: IMAGE
          command: [tini, -s, --, celery, worker, --concurrency=2, --disable-prefetch, --task-events, --loglevel=INFO]
          envFrom:
            - configMapRef: {name: lazaretto}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lazaretto-supervisor
spec:
  replicas: 1
  selector:
    matchLabels: {app: lazaretto-supervisor}
  template:
    metadata:
      labels: {app: lazaretto-supervisor}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      serviceAccountName: lazaretto
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: supervisor
          image: IMAGE
          command: [tini, -s, --, lazaretto, supervise, --address=0.0.0.0]
          envFrom:
            - configMapRef: {name: lazaretto}
          ports:
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            initialDelaySeconds: 20
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
