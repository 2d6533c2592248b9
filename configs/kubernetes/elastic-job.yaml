# An elastic job of two to four pods. It needs an image with Muster, a volume claim `training` that
# all pods can write to, and a secret:
#   kubectl create secret generic muster --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
#   kubectl apply -f elastic-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20
  # A pod that is taken away is replaced, and does not count as a failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  # Pods that never got a node must not keep the job open.
  successPolicy:
    rules:
      - succeededCount: 2
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 70
      containers:
        - name: train
          image: muster:latest
          workingDir: /work
          command:
            - sh
            - -c
            # A mounted secret is a link to root's file, and Muster takes only one of the user's own.
            - >-
              install -m 600 /secret/secret /tmp/secret &&
              exec muster launch --num-machines 2:4 --machine-rank "$JOB_COMPLETION_INDEX"
              --main-process-ip train-0.train --secret-file /tmp/secret --rdzv-dir /work
              --max-restarts 3 --grace-period 60
              muster-train --model model --data chats.jsonl --global-batch-size 64
              --checkpoint-dir checkpoints --checkpoint-every 100 --output tuned
          volumeMounts:
            - name: work
              mountPath: /work
            - name: secret
              mountPath: /secret
              readOnly: true
      volumes:
        - name: work
          persistentVolumeClaim:
            claimName: training
        - name: secret
          secret:
            secretName: muster
