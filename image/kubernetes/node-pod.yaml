# A debug pod that sees every process of one node. Set nodeName and image before creating it.
apiVersion: v1
kind: Pod
metadata:
  name: faultbox-node
  labels:
    app.kubernetes.io/name: faultbox
    # faultbox-pod runs the spec in a pod with this label, and adds no container to it.
    faultbox-role: node
spec:
  nodeName: set-the-node.invalid
  hostPID: true
  restartPolicy: Never
  # A forgotten privileged pod ends by itself.
  activeDeadlineSeconds: 14400
  automountServiceAccountToken: false
  tolerations:
    - operator: Exists
  containers:
    - name: faultbox
      image: set-the-image.invalid/faultbox
      command: [sleep, infinity]
      securityContext:
        privileged: true
        runAsUser: 0
        runAsGroup: 0
        runAsNonRoot: false
