# One agent on each GPU node. Build the image from compose/Dockerfile, and push it to your registry.
# Training pods mount the same host folder, and set LAGGARD_DIR to it and LAGGARD_NODE to spec.nodeName.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: laggard-agent
spec:
  selector:
    matchLabels: {app: laggard-agent}
  template:
    metadata:
      labels: {app: laggard-agent}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: laggard/quarantined, operator: Exists} # A drained node still reports its counters.
      automountServiceAccountToken: false
      # To ask NCCL's RAS during a stall, uncomment these two lines, and --ras below. RAS listens on the
      # training pod's loopback, so those pods need hostNetwork too.
      # hostNetwork: true
      # dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        - name: open-folder # The kubelet makes it writable by root alone.
          image: laggard:0.1.0
          command: [chmod, "1777", /recordings]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: recordings, mountPath: /recordings}
      containers:
        - name: agent
          image: laggard:0.1.0
          args:
            - agent
            - --kafka=kafka:9092
            - --dir=/recordings
            - --dcgm=http://$(HOST_IP):9400/metrics # dcgm-exporter must publish its port on the host.
            # - --ras=localhost:28028
          env:
            - {name: POLARS_MAX_THREADS, value: "1"}
            - name: LAGGARD_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          envFrom:
            - secretRef: {name: laggard-kafka, optional: true} # LAGGARD_KAFKA_* settings
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: recordings, mountPath: /recordings}
      volumes:
        - name: recordings
          hostPath: {path: /var/tmp/laggard, type: DirectoryOrCreate}
