# Four workers for the daemons of servers.yaml. Each takes its rank from JOB_COMPLETION_INDEX.
# Put your own image and command in place of the benchmark.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 16 # the Job ends at so many restarts: 4 for each failed run, so three more runs
  template:
    spec:
      # Each worker restarts in place, with a delay that only its own recent failures double. With
      # Never, every worker's failure doubles the delay of all, to minutes by the second restart.
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example/gradkv
          command: [gradkv, bench]
          env:
            - {name: GRADKV_SERVERS, value: "gradkv-0.gradkv,gradkv-1.gradkv"}
            - {name: GRADKV_JOB, value: train}
            - {name: GRADKV_SIZE, value: "4"} # as completions
            - {name: GRADKV_KEY_FILE, value: /run/secrets/gradkv/keys}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /run/secrets/gradkv, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: gradkv, defaultMode: 0440}
