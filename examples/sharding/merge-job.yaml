# Apply once faultbox-shards is complete. This Job fails unless every test passed.
apiVersion: batch/v1
kind: Job
metadata:
  name: faultbox-merge
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: faultbox
          image: set-the-image.invalid/faultbox
          env:
            - {name: BUNDLES, value: /bundles}
          command: [sh, -c]
          args:
            - faultbox merge "$BUNDLES"/shard-*.fb --bundle "$BUNDLES/run.fb"
          volumeMounts:
            - {name: bundles, mountPath: /bundles}
      volumes:
        - name: bundles
          persistentVolumeClaim: {claimName: faultbox-bundles}
