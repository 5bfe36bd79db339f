# Two workers with four GPUs each, for Kubeflow's MPI Operator: kubectl apply -f mpijob.yaml
#
# Replace both images with your own. It needs hvd-accum, an MPI, your script, and an ssh client
# and server that accept the operator's keys in /root/.ssh (start from mpioperator/base).
# Keep -np equal to the workers' replicas times slotsPerWorker, and --slots-per-host to the latter.
#
# When a worker is drained or preempted, the ranks save through
# hvd.callbacks.BackupAndRestore("/backup"), and the launcher waits until all workers run again. A
# worker that crashes is restarted, and the job resumes from the last save. The operator fails a job
# whose pod the kubelet evicts under node pressure: apply it again, and it resumes too. The claim
# named backup must be one that all workers can mount.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvd-accum
spec:
  slotsPerWorker: 4
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 6
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: launcher
              image: registry.example.com/train:1.0
              workingDir: /app
              command:
                - hvd-accum-run
                - -np
                - "8"
                - --host-discovery-script
                - /etc/mpi/discover_hosts.sh
                - --slots-per-host
                - "4"
                - --start-timeout
                - "300"
                - --max-restarts
                - "3"
                - --grace-seconds
                - "110"
                - python
                - train.py
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: worker
              image: registry.example.com/train:1.0
              lifecycle:
                preStop:
                  exec:
                    # Kubernetes would signal only the ssh server. This needs procps in the image.
                    command:
                      - sh
                      - -c
                      - pkill -f '^python train.py'; while pgrep -f '^python train.py'; do sleep 1; done
              resources:
                limits:
                  nvidia.com/gpu: 4
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
                - name: backup
                  mountPath: /backup
          volumes:
            - name: backup
              persistentVolumeClaim:
                claimName: backup
            # Ranks on one worker reduce through /dev/shm, which a container limits to 64 MB.
            - name: shared-memory
              emptyDir:
                medium: Memory
