# Two daemons, at gradkv-0.gradkv and gradkv-1.gradkv. They need an image (see Dockerfile) and a key:
#
#     gradkv keygen | kubectl create secret generic gradkv --from-file=keys=/dev/stdin
apiVersion: v1
kind: Service
metadata:
  name: gradkv
spec:
  clusterIP: None # a name for each pod: every daemon holds a different part of each tensor
  selector:
    app.kubernetes.io/name: gradkvd
  ports:
    - {name: gradkv, port: 7411}
    - {name: metrics, port: 7412}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gradkv
spec:
  serviceName: gradkv
  replicas: 2
  podManagementPolicy: Parallel
  updateStrategy:
    type: OnDelete # replacing a daemon ends the runs that it serves, unless they have replicas
  selector:
    matchLabels:
      app.kubernetes.io/name: gradkvd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gradkvd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7412"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600 # for the daemon to save its jobs
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gradkvd
          image: registry.example/gradkv
          command: [gradkvd]
          args:
            - --listen=0.0.0.0:7411
            - --keys=/run/secrets/gradkv/keys
            - --data-dir=/var/lib/gradkv
            - --metrics=0.0.0.0:7412
            - --public-metrics
          ports:
            - {name: gradkv, containerPort: 7411}
            - {name: metrics, containerPort: 7412}
          resources: # the defaults of --threads and --max-memory follow the limits
            limits: {cpu: "4", memory: 16Gi}
          startupProbe: # up to 10 minutes to load the jobs that it saved
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            failureThreshold: 6
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /run/secrets/gradkv, readOnly: true}
            - {name: data, mountPath: /var/lib/gradkv}
      volumes:
        - name: keys
          secret: {secretName: gradkv, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 64Gi} # 5 times a daemon's data: 3 checkpoints, the next, and a save
